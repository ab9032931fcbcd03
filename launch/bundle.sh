#!/usr/bin/env bash
# Pack what launch/gpu.sh needs on an offline machine into bundle/, in parts of at most 40 MiB:
# the libraries that a PyTorch image lacks, and sets that are prepared, since CLIP is not there.
#
#   launch/bundle.sh [PACKAGE ...]    with more packages, if that machine lacks them too
#
# TARGET_PYTHON is that machine's version (default 3.12). It must be x86-64 Linux.
set -euo pipefail
EXTRAS="[test]"
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

packages=(
    annotated-types braceexpand ftfy hjson imagecodecs omegaconf open-clip-torch pillow pillow-heif
    pydantic pydantic-core submitit torch-fidelity typing-extensions typing-inspection wcwidth
    webdataset "$@"
)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work"/{contents,parts}
pip=(python -m pip -qq --disable-pip-version-check)

echo "Fetching the libraries, in the versions that are in .venv."
"${pip[@]}" list --format=freeze --exclude-editable >"$work/versions"
pinned=(--no-deps --constraint "$work/versions")
"${pip[@]}" wheel "${pinned[@]}" --wheel-dir "$work" deepspeed # which publishes no wheel
"${pip[@]}" install "${pinned[@]}" --target "$work/contents/site" --no-compile \
    --only-binary=:all: --python-version "${TARGET_PYTHON:-3.12}" \
    --platform={manylinux2014,manylinux_2_{17..34}}_x86_64 \
    "$work"/deepspeed-*.whl "${packages[@]}"

python -m t2i_dist prepare mnist --out "$work/contents/mnist"
python -m pytest -q --basetemp "$work/pytest" tests/test_bundle.py::test_the_fixtures_to_bundle
mkdir "$work/contents/fixtures"
mv "$work"/pytest/once/{tiny-data,cache} "$work/contents/fixtures"

echo "Compressing."
tar -C "$work/contents" -c . | xz -2 --threads=0 | split --bytes=40M - "$work/parts/"
parts=("$work"/parts/*)
rm -rf bundle/part-*
mkdir -p bundle
for index in "${!parts[@]}"; do
    mv "${parts[index]}" "bundle/part-$((index + 1))-of-${#parts[@]}"
done
du -h bundle/part-*
echo "Copy the checkout and these parts to the GPU machine, and run launch/gpu.sh there."
