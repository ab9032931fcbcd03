# A small KL autoencoder, the teacher of latent-diffusion.
method: autoencoder
train:
  steps: 2500
  batch_size: 32
optim:
  lr: 3.0e-3
  muon_lr: 0.03
  clip: 1.0
  warmup: 30
  decay: 0.8
  ema: 0.03
