# `dcgan` for 64-pixel colour pictures, on one GPU or more.
base: dcgan
model:
  width: 64
  noise_width: 128
  text_width: 128
  discriminator_width: 64
  discriminator_hidden: 512
  instance_noise: 0.1
train:
  steps: 100000
  batch_size: 256
optim:
  lr: 5.0e-4
  muon_lr: 0.005
  decay: 0.3
checkpoint:
  every: 5000
log:
  samples_every: 2500
