"""`python -m t2i_dist` is `t2i-dist`."""

from t2i_dist.commands.cli import main

if __name__ == "__main__":
    main()
