# shellcheck shell=bash
# Sourced by the other scripts: goes to the checkout, and makes and enters its .venv.
# EXTRAS, such as "[test]", names optional dependencies. PYTHON names the interpreter to start from.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

[[ -x .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv
export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH

stamp=.venv/installed${EXTRAS:-}
if ! cmp -s pyproject.toml "$stamp"; then
    echo "Installing t2i-dist into .venv. The first time, that downloads PyTorch."
    pip install --quiet --editable ".${EXTRAS:-}" || exit
    cp pyproject.toml "$stamp"
fi
