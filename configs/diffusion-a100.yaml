# `diffusion` for a node of 8 GPUs: 256 images each a step, and four times the width.
base: diffusion
model:
  width: 64
  widest: 256
  blocks: 2
  core_width: 512
  core_blocks: 2
  text_width: 128
  embedding_width: 256
train:
  steps: 4000
  batch_size: 2048
optim:
  lr: 2.0e-3
  muon_lr: 0.03
  warmup: 200
