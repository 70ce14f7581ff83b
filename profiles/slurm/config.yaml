# snakemake --profile profiles/slurm
#
# Set your partitions and account below. Threads, memory and the number of GPUs come from the study, and
# any of them can be overridden here too (`gpu: 0` on a cluster without GPUs). docs/clusters.md has more.
executor: slurm
jobs: 50
latency-wait: 60

# A job that is preempted or runs out of time is submitted again. A run's own error is not retried, and the
# runs of a job that has saved nothing in three attempts fail.
retries: 1000

# Uncomment on a cluster that keeps no accounting database.
# slurm-status-command: squeue

default-resources:
  runtime: 30  # minutes
  # slurm_account: my-account
  # slurm_partition: cpu

# Leave `tasks` and `nodes` unset: the rules ask for one task on each of the study's `resources.nodes`.
set-resources:
  train:
    runtime: 240
    # slurm_partition: gpu
    # gpu_model: a100
  sample:
    runtime: 120
    # slurm_partition: gpu
  score:
    runtime: 120
    # slurm_partition: one-that-can-reach-the-judge
