# For coloured_digits.py. Colour needs more width, and a caption of three parts more guidance.
base: diffusion
preset: digits
data:
  dir: data/coloured
model:
  width: 24
train:
  steps: 4500
  batch_size: 48
sample:
  guidance: 4.0
  guided_times: [0.4, 0.95]
  temperature: 1.0
