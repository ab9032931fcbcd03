"""Submitting jobs to Slurm, or to this machine. See docs/slurm.md."""
