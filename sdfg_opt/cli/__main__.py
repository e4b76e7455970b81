"""`python -m sdfg_opt.cli`, for where the command is not on PATH."""

import sys

from sdfg_opt.cli import main

if __name__ == "__main__":
    sys.exit(main())
