# A DCGAN that keeps its modes: a projection discriminator that sees noise and judges variety.
method: gan
train:
  steps: 4000
  batch_size: 64
optim:
  lr: 5.0e-3
  muon_lr: 0.025
  betas: [0.5, 0.99]
  decay: 0.8
  ema: 0.05
