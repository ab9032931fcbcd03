#!/usr/bin/env bash
# The paper's experiments on MNIST, beside the default recipes, ending in runs/paper/report.html.
# Run it again to carry on after an interruption, or with more epochs to train further.
#
#   --epochs N         for paper-diffusion (default 100, as in the paper)
#   --other-epochs N   for its two variants and the two DCGANs (default: as many)
#   --count N          images for each score (default 2000)
#   --short            --epochs 1 --count 500
set -euo pipefail
epochs=100 others='' count=2000
while (($#)); do
    case $1 in
    --short) epochs=1 count=500 ;;
    --epochs) epochs=${2:?needs a number} && shift ;;
    --other-epochs) others=${2:?needs a number} && shift ;;
    --count) count=${2:?needs a number} && shift ;;
    *) sed -n '2,8s/^# \{0,1\}//p' "$0" >&2 && exit 2 ;;
    esac
    shift
done
for number in "$epochs" "${others:=$epochs}" "$count"; do
    [[ $number =~ ^[1-9][0-9]*$ ]] || { echo "$number is not a whole number above 0." >&2 && exit 2; }
done
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

out=runs/paper
runs=()
experiment() { # NAME RECIPE [key=value ...]
    runs+=("$out/$1")
    t2i-dist train --config "$2" "run.dir=$out/$1" "${@:3}"
}
lasting() { # EPOCHS BATCH
    echo "train.steps=$((($1 * 60000 + $2 - 1) / $2))"
}
# The three diffusion runs log their held-out loss at the same steps, about once an epoch.
diffusion=(paper-diffusion log.held_out_every=59)

experiment paper-diffusion "${diffusion[@]}" "$(lasting "$epochs" 1024)"
experiment paper-diffusion-concat "${diffusion[@]}" "$(lasting "$others" 1024)" model.skip=concat
experiment paper-diffusion-table "${diffusion[@]}" "$(lasting "$others" 1024)" model.condition=table
experiment paper-dcgan paper-dcgan "$(lasting "$others" 64)"
experiment paper-dcgan-noisy paper-dcgan-noisy "$(lasting "$others" 64)"
experiment diffusion diffusion evaluate.every=1000 "evaluate.count=$count"
experiment dcgan dcgan evaluate.every=1000 "evaluate.count=$count"

for steps in 10 50; do
    t2i-dist evaluate "$out/paper-diffusion" --count "$count" --metrics accuracy --steps "$steps"
done
for steps in 2 4 8 32; do
    t2i-dist evaluate "$out/diffusion" --count "$count" --metrics accuracy --steps "$steps"
done
# The report scores only what a run has not kept from before.
t2i-dist report "${runs[@]}" --count "$count" --metrics accuracy,novelty,is --out "$out/report.html"
