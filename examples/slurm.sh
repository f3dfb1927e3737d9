#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=12:00:00
#SBATCH --requeue

# Every task runs the same command, on one GPU. Submit the job again to resume it.
export JAX_COMPILATION_CACHE_DIR="$SCRATCH/jax-cache"
srun --kill-on-bad-exit jaxlens run des --size full --config survey.toml \
    --runs "$SCRATCH/CosmoGrid/raw/grid" --out "$SCRATCH/des" --distributed
