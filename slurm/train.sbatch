#!/bin/bash
# Training, with one rank for each task. For GPUs, add --gpus-per-node and one task for each.
#
#   sbatch train.sbatch CONFIG train.schedule=full-batch [KEY=VALUE ...]
#
#SBATCH --job-name=delta-train
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=1
#SBATCH --time=240
#SBATCH --signal=B:USR1@180

python=${DELTA_HPC_PYTHON:-python}
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}  # srun does not inherit it in Slurm 22.05
# The wrapper saves and requeues the job at its time limit.
exec "$python" -m delta_hpc.cluster.requeue srun --mpi=none --kill-on-bad-exit=1 \
    "$python" -m delta_hpc train "$@"
