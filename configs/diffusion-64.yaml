# `diffusion` for 64-pixel colour pictures, on one GPU or more.
base: diffusion
model:
  width: 96
  widest: 256
  blocks: 2
  attention: 2
  core_width: 512
  core_blocks: 2
  text_width: 256
  embedding_width: 512
  time_std: 1.2
  finishing_share: 0.1
  weak_every: 8
train:
  steps: 100000
  batch_size: 256
optim:
  lr: 5.0e-4
  muon_lr: 0.01
  weight_decay: 0.05
  warmup: 1000
  decay: 0.3
  ema: 0.02
checkpoint:
  every: 5000
log:
  samples_every: 2500
sample:
  steps: 32
  guidance: 3.0
  autoguidance: 0.5
  guided_times: [0.3, 0.9]
  temperature: 1.0
