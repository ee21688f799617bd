"""`python -m safetrain`."""

import sys

from safetrain._cli import main

if __name__ == "__main__":
    sys.exit(main())
