#!/bin/bash
# Prediction. Each task of the array, numbered from 0, writes its share of the missing tiles.
#
#   sbatch predict.sbatch CONFIG [KEY=VALUE ...]
#
#SBATCH --job-name=delta-predict
#SBATCH --output=%x-%A_%a.log
#SBATCH --open-mode=append
#SBATCH --requeue
# --- resources and settings: edit them, or let `delta-hpc submit` fill them in
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --array=0-3
#SBATCH --time=240
#SBATCH --signal=B:USR1@180

python=${DELTA_HPC_PYTHON:-python}
# --- end

export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}  # srun does not inherit it in Slurm 22.05
# The wrapper saves and requeues the job at its time limit.
exec "$python" -m delta_hpc.cluster.requeue srun --mpi=none --kill-on-bad-exit=1 \
    "$python" -m delta_hpc predict "$@" --part "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"
