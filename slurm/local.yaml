# This machine, without Slurm: a rank on each GPU, or one on the CPU. `submit` waits for the job.
scheduler: local
