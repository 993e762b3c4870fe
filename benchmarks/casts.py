"""The same as `python -m fp8ext.bench casts`, but on the CPU unless told otherwise."""

import sys

from fp8ext.bench.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["casts", "--device", "cpu", *sys.argv[1:]]))
