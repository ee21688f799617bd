from examples.common import cli
from examples.vid2vid.train import main

if __name__ == "__main__":
    cli.run(main)
