# Nodes of 8 A100s, with a rank on each GPU. Add your site's partition and account, here or as
# cluster.partition=NAME. docs/slurm.md lists every key.
nodes: 1
gpus_per_node: 8
cpus_per_rank: 8
memory_gb: 400
minutes: 240
warning_seconds: 120
