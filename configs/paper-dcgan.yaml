# The paper's DCGAN. docs/paper.md says which values it states and which are assumed.
method: gan
data:
  bare_labels: 1.0
model:
  noise_width: 100
  text: pooled
  text_width: 128
  text_scale: 0.01 # at 1 the text outgrows the noise, and each caption gets a single image
  width: 64
  discriminator_width: 64
  discriminator_hidden: 0
  discriminator_rate: 1.0
  lean: false
  head: join
  group: 1
  discriminator_norm: true
  instance_noise: 0.0
  matching_weight: 0.0
  pixel_weight: 1.0
  feature_weight: 1.0
  initial_std: 0.02
train:
  steps: 93750 # 100 epochs of MNIST
  batch_size: 64
optim:
  lr: 2.0e-4
  betas: [0.5, 0.999]
checkpoint:
  every: 5000
log:
  samples_every: 5000
