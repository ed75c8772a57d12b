#!/bin/bash
# Any stage, with one rank for each task. For GPUs, add --gpus-per-node and one task for each.
#
#   sbatch stage.sbatch ingest CONFIG [KEY=VALUE ...]
#   sbatch --nodes=1 --array=0-7 stage.sbatch predict CONFIG [KEY=VALUE ...]
#
#SBATCH --open-mode=append
#SBATCH --requeue
# --- resources and settings: edit them, or let `delta-hpc submit` fill them in
#SBATCH --job-name=delta
#SBATCH --output=%x-%j.log
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=1
#SBATCH --time=240
#SBATCH --signal=B:USR1@180

python=${DELTA_HPC_PYTHON:-python}
# --- end

# Each task of an array, numbered from 0, does its share of the survey tiles.
if [[ -n $SLURM_ARRAY_TASK_ID ]]; then
    set -- "$@" --part "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"
fi
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}  # srun does not inherit it in Slurm 22.05
# The wrapper saves and requeues the job at its time limit.
exec "$python" -m delta_hpc.cluster.requeue srun --mpi=none --kill-on-bad-exit=1 \
    "$python" -m delta_hpc "$@"
