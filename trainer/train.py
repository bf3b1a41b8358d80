"""The script for `accelerate launch`: the same as `imago train`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if not __package__:
        # Run as a file, this folder would come first on the path, and its modules would hide other packages.
        sys.path[0] = str(Path(__file__).resolve().parents[1])
    from trainer.cli import main

    main(["train", *sys.argv[1:]])
