#!/bin/bash
# One run on two nodes of four GPUs. Submit it again, or let Slurm requeue it, and the run resumes.
#
#     sbatch examples/slurm.sbatch
#
#SBATCH --job-name=covey
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=2
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --requeue
# Two minutes before the limit, so that rank 0 has time for a checkpoint.
#SBATCH --signal=TERM@120

set -euo pipefail
export OMP_NUM_THREADS=1
run=runs/slurm

# Compute nodes often have no internet. Download the data beforehand, or point COVEY_DATA at a copy.
if [ -f "$run/config.toml" ]; then
    command=(resume "$run")
else
    command=(run --data cifar10 --clients 1000 --per-round 100 --rounds 500 --out "$run")
fi
srun --kill-on-bad-exit covey "${command[@]}" --engine mpi --device cuda
