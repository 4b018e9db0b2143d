#!/bin/bash
# Reconstruct on one GPU. Submit from an environment that has torchlens, with your site's account
# and partition:
#
#   sbatch scripts/reconstruct.slurm config.toml
#   sbatch --array=0-2 scripts/reconstruct.slurm a.toml b.toml c.toml    # one config for each task
#
# Arguments that start with a dash, such as --overwrite, go to `torchlens reconstruct`.
# `torchlens check` says how much memory and time to ask for.
#
#SBATCH --job-name=torchlens
#SBATCH --output=torchlens-%j.log
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=48G
#SBATCH --time=01:00:00
set -euo pipefail

configs=()
options=(--device=cuda)  # an error is better than hours on the node's CPU
for argument in "$@"; do
    if [[ $argument == -* ]]; then options+=("$argument"); else configs+=("$argument"); fi
done

index=${SLURM_ARRAY_TASK_ID:-0}
if ((index >= ${#configs[@]})) || [[ -z ${SLURM_ARRAY_TASK_ID:-} && ${#configs[@]} -gt 1 ]]; then
    echo "Give one config, or N configs with --array=0-(N-1). Task $index got ${#configs[@]}." >&2
    exit 2
fi

export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}
exec torchlens reconstruct "${options[@]}" "${configs[index]}"
