# `dcgan` for a node of 8 GPUs: 128 images each a step, and four times the width.
base: dcgan
model:
  width: 64
  noise_width: 128
  discriminator_width: 64
  discriminator_hidden: 512
train:
  steps: 10000
  batch_size: 1024
optim:
  lr: 2.0e-3
