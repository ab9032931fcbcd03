# The U-Net and method of `diffusion`, on the latents of teacher=AUTOENCODER_RUN.
base: diffusion
method: latent
model:
  patch: 1
  width: 24
  core_width: 384
  core_blocks: 2
  time_mean: 0.3 # fewer values than the image has pixels, so less noise hides as much
train:
  steps: 6500
sample:
  guidance: 2.1
  temperature: 1.06
  guided_times: [0.42, 0.78]
