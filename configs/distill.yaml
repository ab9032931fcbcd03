# A one-step generator from teacher=DIFFUSION_RUN. start_from=DCGAN_RUN brings its discriminator.
method: distill
model:
  discriminator_rate: 5.0
  instance_noise: 0.4
train:
  steps: 1400
  batch_size: 64
optim:
  lr: 2.0e-4
  muon_lr: 0.003
  betas: [0.5, 0.99]
  clip: 1.0
  warmup: 20
  decay: 0.6
  ema: 0.05
