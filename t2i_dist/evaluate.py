"""`torchrun -m t2i_dist.evaluate` is `t2i-dist evaluate` on several ranks."""

import sys

from t2i_dist.commands.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
