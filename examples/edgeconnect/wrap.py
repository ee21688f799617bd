"""`python examples/edgeconnect/wrap.py PATH ARGS...` runs `safetrain wrap edge-connect PATH ARGS...`."""

import sys

if __name__ == "__main__":
    if not __package__:
        del sys.path[0]  # This folder, whose modules would hide those of the checkout.
    from safetrain._cli import main

    sys.exit(main(["wrap", "--as-example", "edge-connect", *sys.argv[1:]]))
