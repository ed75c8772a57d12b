#!/bin/bash
# Scores and the report, and any tiles that are still missing.
#
#   sbatch report.sbatch CONFIG [KEY=VALUE ...]
#
#SBATCH --job-name=delta-report
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
# --- resources and settings: edit them, or let `delta-hpc submit` fill them in
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --time=240
#SBATCH --signal=B:USR1@180

python=${DELTA_HPC_PYTHON:-python}
# --- end

export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}  # srun does not inherit it in Slurm 22.05
# The wrapper saves and requeues the job at its time limit.
exec "$python" -m delta_hpc.cluster.requeue srun --mpi=none --kill-on-bad-exit=1 \
    "$python" -m delta_hpc report "$@"
