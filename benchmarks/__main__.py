"""`python -m benchmarks [NAME ...]` runs each benchmark in a process of its own."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

NAMES = (
    *("quality", "sampling", "training", "ranks", "commands", "text", "loading"),
    *("scoring", "wide", "steps", "memory", "saving", "growth", "kills", "launches", "compiling"),
    *("tars", "transformer", "index", "one_of_many", "releases"),
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(NAMES)}; by default, all")
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()}")
    root = {"PYTHONPATH": str(Path(__file__).parents[1])}
    for name in names:
        print(f"\n## {name}", flush=True)
        subprocess.run(
            [sys.executable, "-m", f"benchmarks.{name}"], env=os.environ | root, check=True
        )
