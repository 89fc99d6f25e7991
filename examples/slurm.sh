#!/usr/bin/env bash
# From the repository's root, with nanogrpo's environment active: sbatch examples/slurm.sh
# The repository, and so runs/, must be on a disk that the machines share. A requeued job resumes by itself.
#SBATCH --job-name=nanogrpo
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
# A quarter of an hour's warning, of which torchrun leaves its ranks 14 minutes to write the checkpoint's 366 GB.
#SBATCH --signal=TERM@900
set -euo pipefail

first_machine=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun torchrun --nnodes "$SLURM_NNODES" --nproc_per_node "$SLURM_GPUS_PER_NODE" --max-restarts 3 --shutdown-timeout 840 \
  --rdzv-backend c10d --rdzv-endpoint "$first_machine:29400" --rdzv-id "$SLURM_JOB_ID" \
  train.py --recipe qwen3-30b-32k --out runs/qwen3-30b-32k "$@"
