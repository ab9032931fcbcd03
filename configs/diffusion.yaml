# Flow matching in a small U-Net: the shortest way to a good model on two cores.
method: flow
data:
  caption_dropout: 0.1
train:
  steps: 3400
  batch_size: 96
optim:
  lr: 2.5e-3
  muon_lr: 0.03
  clip: 1.0
  warmup: 50
  decay: 0.8
  ema: 0.1
sample:
  steps: 16
  guidance: 1.95
  temperature: 1.04
  guided_times: [0.53, 0.84]
