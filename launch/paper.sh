#!/usr/bin/env bash
# The paper's experiments on MNIST, beside the default recipes, ending in runs/paper/report.html.
# Run it again to carry on after an interruption.
#
#   --epochs N   for each of the paper's models (default 100, as in the paper)
#   --count N    images for each score (default 2000)
#   --short      --epochs 1 --count 500
set -euo pipefail
epochs=100 count=2000
while (($#)); do
    case $1 in
    --short) epochs=1 count=500 ;;
    --epochs) epochs=${2:?needs a number} && shift ;;
    --count) count=${2:?needs a number} && shift ;;
    *) sed -n '2,7s/^# \{0,1\}//p' "$0" >&2 && exit 2 ;;
    esac
    shift
done
[[ $epochs$count =~ ^[1-9][0-9]*$ ]] || { echo "--epochs and --count take whole numbers." >&2 && exit 2; }
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

out=runs/paper
runs=()
experiment() { # NAME RECIPE [key=value ...]
    runs+=("$out/$1")
    t2i-dist train --config "$2" "run.dir=$out/$1" "${@:3}"
    t2i-dist evaluate "$out/$1" --count "$count" --metrics accuracy,novelty,is
}
diffusion_steps=train.steps=$(((epochs * 60000 + 1023) / 1024))
dcgan_steps=train.steps=$(((epochs * 60000 + 63) / 64))

experiment paper-diffusion paper-diffusion "$diffusion_steps"
experiment paper-diffusion-concat paper-diffusion "$diffusion_steps" model.skip=concat
experiment paper-diffusion-table paper-diffusion "$diffusion_steps" model.condition=table
experiment paper-dcgan paper-dcgan "$dcgan_steps"
experiment paper-dcgan-noisy paper-dcgan-noisy "$dcgan_steps"
experiment diffusion diffusion evaluate.every=1000 "evaluate.count=$count"
experiment dcgan dcgan evaluate.every=1000 "evaluate.count=$count"

for steps in 10 50; do
    t2i-dist evaluate "$out/paper-diffusion" --count "$count" --metrics accuracy --steps "$steps"
done
for steps in 2 4 8 32; do
    t2i-dist evaluate "$out/diffusion" --count "$count" --metrics accuracy --steps "$steps"
done
t2i-dist report "${runs[@]}" --count "$count" --out "$out/report.html"
