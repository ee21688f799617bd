"""`python examples/vid2vid/wrap.py PATH ARGS...` runs `safetrain wrap vid2vid PATH ARGS...`."""

import sys

if __name__ == "__main__":
    if not __package__:
        del sys.path[0]  # This folder, whose modules would hide those of the checkout.
    from safetrain._cli import main

    sys.exit(main(["wrap", "--as-example", "vid2vid", *sys.argv[1:]]))
