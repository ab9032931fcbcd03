# The U-Net and method of `diffusion`, on the latents of teacher=AUTOENCODER_RUN.
base: diffusion
method: latent
model:
  patch: 1
  width: 32
