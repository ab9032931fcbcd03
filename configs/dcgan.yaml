# A DCGAN that keeps its modes: a projection discriminator, instance noise and an EMA generator.
method: gan
train:
  steps: 3000
  batch_size: 64
optim:
  lr: 1.0e-3
  betas: [0.5, 0.99]
  decay: 0.8
  ema: 0.1
