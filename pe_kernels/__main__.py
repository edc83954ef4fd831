"""The command line."""

import sys

from pe_kernels.cli import main

if __name__ == "__main__":
    sys.exit(main())
