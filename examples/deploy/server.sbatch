#!/bin/bash
#SBATCH --nodes=4 --ntasks-per-node=8 --requeue
# A job with a server of its own, which resumes if the job is requeued. Every node must see
# $HOME/run, since a requeued job may start elsewhere.
export GRADPOOL_TOKEN=$(gradpool token)
mkdir -p "$HOME/run"
gradpool serve --bind 0.0.0.0:5000 --workers "$SLURM_NTASKS" \
    --checkpoint "$HOME/run/model.safetensors" &
server=$!
trap 'kill $server; wait $server' EXIT
# This passes the token on even if the job was submitted with --export=NONE.
srun --export=ALL python train.py --server "$(hostname):5000"
