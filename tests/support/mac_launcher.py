"""`python mac_launcher.py CHIP ARGUMENTS...` runs the command line after `mac.run_as(CHIP)`."""

import sys
from pathlib import Path

from mlx_spec.cli import main

run = main.run


def run_as_a_mac(arguments):
    # The import is late because `main` first sets environment variables that the libraries read when they are imported.
    from tests.support import mac

    mac.run_as(arguments[0])
    return run(arguments[1:])


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])
    main.run = run_as_a_mac
    main.main()
