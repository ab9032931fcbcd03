# shellcheck shell=bash
# Sourced by the other scripts: goes to the checkout, and makes and enters its .venv.
# EXTRAS, such as "[test]", names optional dependencies. PYTHON names the interpreter to start from.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

needed=$(<.python-version)
version_of() { "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null; }
new_enough() { printf '%s\n' "$needed" "$(version_of "$1")" | sort -VC; }

# A .venv stays if it is new enough, unless PYTHON asks for another version.
if ! new_enough .venv/bin/python ||
    [[ -n ${PYTHON:-} && $(version_of "$PYTHON") != "$(version_of .venv/bin/python)" ]]; then
    python=${PYTHON:-python3}
    [[ -z ${PYTHON:-} ]] && ! new_enough python3 && new_enough "python$needed" && python=python$needed
    if ! new_enough "$python"; then
        echo "Error: t2i-dist needs Python $needed or newer, and $python is $(version_of "$python" || echo missing)." >&2
        echo "Install it, and if it is not on the PATH, run again with PYTHON=/path/to/python$needed." >&2
        exit 1
    fi
    [[ ! -e .venv ]] || echo "Remaking .venv with Python $(version_of "$python")."
    "$python" -m venv --clear .venv || exit
fi
[[ -x .venv/bin/pip ]] || .venv/bin/python -m ensurepip --default-pip >/dev/null || exit
export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH

stamp=.venv/installed${EXTRAS:-}
if ! cmp -s pyproject.toml "$stamp"; then
    echo "Installing t2i-dist into .venv. The first time, that downloads PyTorch."
    pip install -qq --disable-pip-version-check --editable ".${EXTRAS:-}" || exit
    cp pyproject.toml "$stamp"
fi
