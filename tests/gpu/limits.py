"""Run on this GPU as if it had another's SMs, shared memory and kind of copies.

`python -m tests.gpu.limits a100 bench MODEL ...` runs a megac command so.
"""

import sys
from dataclasses import replace

from megac.cli.app import main
from megac.ir.target import TARGETS
from megac.runtime import driver

_OWN = driver._target_of


def keep_to_limits(name):
    driver._target_of = lambda found: replace(TARGETS[name], name=f"{found.name} as {name}", arch=_OWN(found).arch)


if __name__ == "__main__":
    keep_to_limits(sys.argv.pop(1))
    main()
