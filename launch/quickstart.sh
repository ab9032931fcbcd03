#!/usr/bin/env bash
# From a fresh clone to a picture of digits. Arguments are settings for `t2i-dist train`.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

t2i-dist prepare mnist --out data/mnist
t2i-dist train "$@" run.dir=runs/diffusion
t2i-dist sample runs/diffusion --prompt={0..9} --count 10 --out samples/quickstart
echo "Your digits: $PWD/samples/quickstart/grid.png"
