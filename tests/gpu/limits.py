"""Run on this GPU as if it had another's SMs, shared memory and kind of copies.

`python -m tests.gpu.limits a100 bench MODEL ...` runs a megac command so.
"""

import sys
from dataclasses import replace
from functools import partial

from megac.cli import search
from megac.cli.app import main
from megac.ir.target import TARGETS
from megac.runtime import driver
from megac.tuning.processes import in_own_process

_OWN = driver._target_of


def keep_to_limits(name):
    driver._target_of = lambda found: replace(TARGETS[name], name=f"{found.name} as {name}", arch=_OWN(found).arch)
    search.in_own_process = lambda work: in_own_process(partial(_within_limits, name, work))


def _within_limits(name, work):
    keep_to_limits(name)
    return work()


if __name__ == "__main__":
    keep_to_limits(sys.argv.pop(1))
    main()
