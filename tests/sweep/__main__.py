"""Compares megac with transformers on a tiny random model of every causal LM type, and writes docs/models.md."""

import argparse
import os
import sys
from pathlib import Path

DOC = Path(__file__).resolve().parents[2] / "docs" / "models.md"


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="only these types, and the doc is not written")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="types at a time (default: 1)")
    parser.add_argument("--ranks", type=int, default=1, metavar="N", help="in tensor parallel; the doc is not written")
    options = parser.parse_args(arguments)
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")

    from tests.sweep import build, isolate, report, verdict  # after --help, since they take seconds

    if unknown := [name for name in options.types if name not in build.TYPES]:
        parser.error(f"not a causal LM type in this transformers: {', '.join(unknown)}")
    verdicts = {}
    for name, result in isolate.sweep(options.types or build.TYPES, options.jobs, ranks=options.ranks):
        verdicts[name] = result
        print(f"{name:26} {result.kind:12} {result.detail}", flush=True)
    if not options.types and options.ranks == 1:
        report.rewrite(DOC, verdicts)
    print(f"\n{report.summary(verdicts)}")
    failed = {name: result for name, result in sorted(verdicts.items()) if result.kind in verdict.FAILURES}
    for name, result in failed.items():
        print(f"FAILED {name}, {result.kind}: {result.detail}")
    return 1 if failed else 0


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.exit(main())
