"""`torchrun -m t2i_dist.prepare` is `t2i-dist prepare` on several ranks."""

import sys

from t2i_dist.commands.cli import main

if __name__ == "__main__":
    main(["prepare", *sys.argv[1:]])
