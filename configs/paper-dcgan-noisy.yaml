# The paper's DCGAN with noise on the discriminator's images (its Figures 6 and 7).
base: paper-dcgan
model:
  instance_noise: 0.1
