# A diffusion transformer that learns on a laptop: on the set's latents if it has any, or on pixels.
method: flow
model:
  backbone: transformer
  width: 192
  depth: 4
  text_width: 128
  time_mean: 0.6
  time_std: 1.1
  unshifted_side: 16
data:
  caption_dropout: 0.1
train:
  steps: 4000
  batch_size: 32
optim:
  lr: 4.0e-3
  muon_lr: 0.03
  weight_decay: 0.05
  clip: 1.0
  warmup: 50
  decay: 0.7
  ema: 0.1
sample:
  solver: euler # with guidance at all times, as an exported diffusers pipeline samples
  steps: 20
  guidance: 2.0
