#!/bin/bash
#SBATCH --array=1-8 --requeue
# Each element is a rank of an elastic job, which Slurm may preempt and requeue by itself. First start
# `gradpool serve --bind 0.0.0.0:5000` where it will outlive them, with the same token.
# An element that starts after the job has finished would begin it again, so train.py should exit if
# its final output exists.
export GRADPOOL_SERVER=head-node:5000 GRADPOOL_TOKEN=$(cat "$HOME/.gradpool-token")
python train.py
