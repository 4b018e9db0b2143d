#!/bin/bash
# Submit `torchlens run` as a job array with one GPU to a shard, and then a job that collects the results.
# Start it with bash, not sbatch, from an environment that has torchlens:
#
#   bash scripts/run.slurm config.toml 16 --account=cmb --partition=gpu --time=08:00:00
#
# What follows the number of shards goes to sbatch. To resume, submit again, with any number of shards.
#
#SBATCH --job-name=torchlens
#SBATCH --output=torchlens-%j.log
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=48G
#SBATCH --time=04:00:00
set -euo pipefail

if [[ ${1:-} == --job ]]; then  # as submitted below
    export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}
    # An error is better than hours on the node's CPU.
    exec torchlens run --device=cuda ${3:+"--shard=$SLURM_ARRAY_TASK_ID/$3"} -- "$2"
fi

if [[ ! -f ${1:-} || ! ${2:-} =~ ^[1-9][0-9]*$ ]]; then
    echo "Usage: bash $0 CONFIG SHARDS [SBATCH OPTIONS]. CONFIG must exist, and SHARDS be 1 or more." >&2
    exit 2
fi
config=$(realpath -- "$1")
shards=$2
shift 2

array=$(sbatch --parsable "$@" --array="0-$((shards - 1))" "$0" --job "$config" "$shards")
array=${array%%;*}  # a cluster's name may follow
# After any ending, since this job also does what a failed shard left undone.
last=$(sbatch --parsable "$@" --dependency="afterany:$array" "$0" --job "$config")
echo "Submitted the shards as job $array, and the collection as job ${last%%;*}."
