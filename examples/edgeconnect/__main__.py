from examples.common import cli
from examples.edgeconnect.train import main

if __name__ == "__main__":
    cli.run(main)
