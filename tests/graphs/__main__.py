"""Runs random graphs through each of our routes, and reports those that differ from stock."""

import argparse
import os
import sys
from collections import Counter
from pathlib import Path

_PROGRESS_EVERY = 500


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.graphs", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="the number of graphs")
    parser.add_argument("--jobs", type=int, default=1, help="the number of worker processes")
    parser.add_argument(
        "--keep", type=Path, default=Path("build/graphs"), help="the folder for failing files"
    )
    options = parser.parse_args(arguments)
    if options.seed < 0 or min(options.count, options.jobs) < 1:
        parser.error("--seed is at least 0, and --count and --jobs are at least 1")

    # Both are read on import. Each worker has one core, and tests send nothing anywhere.
    os.environ.update(OPENBLAS_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")
    from tests.graphs.campaign import Campaign

    campaign, tally, failed = Campaign(options.keep), Counter[str](), []
    seeds = range(options.seed, options.seed + options.count)
    for done, (seed, verdict) in enumerate(campaign.run(seeds, options.jobs), 1):
        tally.update(verdict.tally)
        if verdict.findings:
            failed.append(seed)
            print(f"seed {seed}: {campaign.path(seed)}", *verdict.findings, sep="\n    ", flush=True)
        if done % _PROGRESS_EVERY == 0 or done == len(seeds):
            cost = tally["microseconds"] / done / 1000
            print(f"{done} of {len(seeds)} graphs, {len(failed)} failed, {cost:.0f} ms a graph", flush=True)
    del tally["microseconds"]
    for name, count in sorted(tally.items()):
        print(f"{count:>12,} {name}")
    if failed:
        print("failing seeds:", *sorted(failed))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
