# A transformer of 0.5 billion weights for 256-pixel latents, on a node of eight A100s or more.
base: transformer
model:
  width: 1152
  depth: 20
  hidden_ratio: 3.0
  text_width: 768
  time_mean: -0.3
  time_std: 1.0
train:
  steps: 200000
  batch_size: 1024
optim:
  lr: 2.0e-4
  muon_lr: 0.005
  betas: [0.95, 0.99]
  weight_decay: 0.1
  warmup: 1000
  decay: 0.3
  ema: 0.05
checkpoint:
  every: 5000
  minutes: 30
log:
  held_out_every: 1000
  samples_every: 2500
sample:
  steps: 28
  guidance: 4.0
