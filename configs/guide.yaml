# A discriminator whose gradient corrects the sampler of teacher=DIFFUSION_RUN.
method: guide
train:
  steps: 2000
  batch_size: 64
optim:
  lr: 2.0e-3
  muon_lr: 0.02
  warmup: 30
  decay: 0.8
  ema: 0.1
sample:
  steps: 16
  guidance: 1.55
  guided_times: [0.53, 0.84]
  discriminator_guidance: 1.5
