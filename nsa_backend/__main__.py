"""`python -m nsa_backend` is the `nsa-rocm` command."""

import sys

from ._cli import main

if __name__ == "__main__":
    sys.exit(main())
