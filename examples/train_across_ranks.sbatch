#!/bin/bash
# From the checkout, with an fp8ext module loaded. sbatch's options win over those below:
#   sbatch --partition=gpu --nodes=2 examples/train_across_ranks.sbatch --context 4
#SBATCH --job-name=fp8-ranks
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=16
#SBATCH --time=10
set -euo pipefail

ranks=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:?the job has no GPU, so set RANKS_PER_NODE}}
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first" | grep -o 'NodeAddr=[^ ]*' | cut -d= -f2)
export OMP_NUM_THREADS=$(((SLURM_CPUS_PER_TASK + ranks - 1) / ranks))

# Each node's task knows its own SLURM_NODEID. `python -m torch.distributed.run` is torchrun.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
  bash -c 'exec python -m torch.distributed.run --node_rank "$SLURM_NODEID" "$@"' torchrun \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc_per_node "$ranks" \
  --master_addr "$address" --master_port $((20000 + SLURM_JOB_ID % 10000)) \
  examples/train_across_ranks.py "$@"
