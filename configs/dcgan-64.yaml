# `dcgan` for 64-pixel colour pictures, on one GPU or more.
base: dcgan
model:
  width: 64
  noise_width: 128
  text_width: 128
  discriminator_width: 64
  text_scale: 0.25
  projected: true
  perceived_stages: 4
  discriminator_rate: 1.0
train:
  steps: 100000
  batch_size: 256
optim:
  lr: 2.0e-3
  muon_lr: 0.0
  betas: [0.0, 0.99]
  decay: 0.3
checkpoint:
  every: 5000
log:
  samples_every: 2500
