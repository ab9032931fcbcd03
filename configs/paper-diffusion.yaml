# The paper's diffusion model. docs/paper.md says which values it states and which are assumed.
method: score
data:
  bare_labels: 1.0
train:
  steps: 5860 # 100 epochs of MNIST
  batch_size: 1024
optim:
  lr: 1.0e-4
  betas: [0.9, 0.999]
sample:
  steps: 250
