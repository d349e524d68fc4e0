"""Compare the validator's verdict with the oracle's on many schedules: python -m tests.oracle.campaign"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import torch

from megac.ir import serial
from megac.ir.ops import Convolution, Recurrence
from megac.validator.certify import validate
from tests.oracle.edit import ops_of, quantised, routed
from tests.oracle.explore import Effort, Verdict, judge
from tests.oracle.failure import FORM, ORDER
from tests.oracle.graphs import random_graph
from tests.oracle.lowerings import MODELS, every_lowering, random_lowering
from tests.oracle.mutations import mutate

SCHEDULES, BATCH, MUTANT_SHARE = 36_000, 100, 0.12
SOURCES = ("mutant", "graph")
# A false accept can hide only among the accepted schedules, so those get the longer search.
THOROUGH, BRIEF = Effort(states=2000, random_runs=2), Effort(states=500, random_runs=0)
MORE_ACTORS = Effort(states=6000, random_runs=2)  # with producers, or with several ranks
FEATURES = {
    "Experts": routed,
    "Shared": lambda schedule: schedule.ring.share and routed(schedule),
    "Split-KV": lambda schedule: schedule.split_kvs(),
    "Several rows": lambda schedule: schedule.batch > 1,
    "Bundles": lambda schedule: any(op.bundle > 1 for op in schedule.split_kvs().values()),
    "Quantised": quantised,
    "Recurrent": lambda schedule: ops_of(schedule, Convolution | Recurrence),
    "Skips": lambda schedule: any(phase.skips for phase in schedule.phases()),
    "Ranks": lambda schedule: schedule.ranks > 1,
}


class Outcome(NamedTuple):
    identity: int
    source: str
    features: frozenset  # its keys of FEATURES
    verdict: Verdict
    rule: str | None  # of the validator's first problem, "crash", or None if it accepts
    evidence: str | None  # the JSON of a false accept or a crash


def generate(rng, names):
    if rng.random() < MUTANT_SHARE:
        return "mutant", mutate(random_lowering(rng, names), rng, rng.choice((1, 1, 2, 3)), form_share=0.2)
    return "graph", mutate(random_graph(rng), rng, rng.choice((0, 1, 1, 2, 3, 4)), form_share=0.03)


def compare(source, schedule, validator):
    try:
        rule = next((problem.rule for problem in validator(schedule)), None)
    except Exception:
        rule = "crash"
    features = frozenset(name for name, has in FEATURES.items() if has(schedule))
    verdict = judge(schedule, BRIEF if rule else MORE_ACTORS if features & {"Experts", "Ranks"} else THOROUGH)
    wrong = rule == "crash" or (rule is None and verdict.kind)
    evidence = serial.dumps(schedule) if wrong else None
    return Outcome(hash(schedule), source, features, verdict, rule, evidence)


def _batch(seed, names, validator, number):
    rng = random.Random(f"{seed}/{number}")
    return [compare(*generate(rng, names), validator) for _ in range(BATCH)]


def campaign(schedules, seed=0, jobs=1, names=tuple(MODELS), validator=validate):
    """The outcomes of this many distinct schedules. They depend on the seed, and not on `jobs`."""
    outcomes, numbers, work = {}, count(), partial(_batch, seed, names, validator)
    # Forked workers hash strings as this process does.
    with multiprocessing.get_context("fork").Pool(jobs) if jobs > 1 else nullcontext() as pool:
        while len(outcomes) < schedules:
            batches = [next(numbers) for _ in range(-(-(schedules - len(outcomes)) // BATCH))]
            for batch in (pool.imap if pool else map)(work, batches):
                for outcome in batch:
                    outcomes.setdefault(outcome.identity, outcome)
    return list(outcomes.values())[:schedules]


def table(outcomes):
    lines = [f"| Schedules | Mutated lowerings | Random graphs | All | {' | '.join(FEATURES)} |"]
    lines.append("|---|" + "--:|" * (3 + len(FEATURES)))

    def row(title, belongs):
        own = list(filter(belongs, outcomes))
        counts = *(sum(o.source == source for o in own) for source in SOURCES), len(own)
        counts += tuple(sum(name in o.features for o in own) for name in FEATURES)
        lines.append(f"| {title} | {' | '.join(f'{number:,}' for number in counts)} |")

    row("**Distinct**", lambda o: True)
    row("**Unsafe by the oracle**", lambda o: o.verdict.kind)
    for title, kinds in (("order", ORDER), ("form", FORM)):
        row(f"Unsafe by {title}", lambda o, kinds=kinds: o.verdict.kind in kinds)
        for kind in kinds:
            row(f"- `{kind}`", lambda o, kind=kind: o.verdict.kind == kind)
    row("**Safe in every interleaving** (explored exhaustively)", lambda o: o.verdict.exhaustive)
    row("**Not broken** by hostile runs", lambda o: not (o.verdict.kind or o.verdict.exhaustive))
    row("**Accepted by the validator**", lambda o: not o.rule)
    row("- explored exhaustively", lambda o: not o.rule and o.verdict.exhaustive)
    row("**False accepts**", lambda o: not o.rule and o.verdict.kind)
    row("Validator crashes", lambda o: o.rule == "crash")
    row("False rejects", lambda o: o.rule and not o.verdict.kind)
    rejects = Counter((o.rule, o.verdict.exhaustive) for o in outcomes if o.rule and not o.verdict.kind)
    lines += ["", "| False rejects, by first rule | Safe in every interleaving | Only not broken |", "|---|--:|--:|"]
    lines += [f"| `{r}` | {rejects[r, True]:,} | {rejects[r, False]:,} |" for r in sorted({r for r, _ in rejects})]
    return "\n".join(lines)


def save(outcomes):
    folder = Path(tempfile.mkdtemp(prefix="megac-campaign-"))
    for number, outcome in enumerate(outcomes):
        path = folder / f"{number}.json"
        path.write_text(outcome.evidence)
        reason = "the validator crashed" if outcome.rule else f"false accept: {outcome.verdict.description}"
        print(f"{path}: {reason}", file=sys.stderr)


def main(arguments=None, names=tuple(MODELS), validator=validate):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=SCHEDULES, help="how many distinct schedules")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    options, start = parser.parse_args(arguments), time.monotonic()
    real = {title: validator(schedule) for title, schedule in every_lowering(names)}
    refused = [f"{title}: {problems[0].message}" for title, problems in real.items() if problems]
    outcomes = campaign(options.schedules, options.seed, options.jobs, names, validator)
    print(table(outcomes), end="\n\n")
    print(f"Real lowerings accepted: {len(real) - len(refused)} of {len(real)}.", *refused, sep="\n")
    print(f"Took {time.monotonic() - start:.0f} s.")
    if wrong := [outcome for outcome in outcomes if outcome.evidence]:
        save(wrong)
    return 1 if wrong or refused else 0


if __name__ == "__main__":
    torch.set_num_threads(1)  # a worker that is forked after OpenMP has started threads waits for them forever
    sys.exit(main())
