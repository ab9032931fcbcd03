"""`torchrun -m t2i_dist.train` is `t2i-dist train` on several ranks."""

import sys

from t2i_dist.commands.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
