"""Run real clusters and clients under a seeded schedule of faults, and check that no name ever had two holders."""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from leaderlib.clock import now
from tests.faults import checker, report, timeline
from tests.faults.history import History, select
from tests.faults.isolation import isolated
from tests.faults.trial import seeded
from tests.servers.base import ROOT

STORM = 30
STORMS = {
    "redis": 15,
    "sentinel": 12,
    "etcd": 15,
    "redlock": 12,
    "postgresql-standby": 6,
    "consul-agents": 6,
    "postgresql": 9,
    "cluster": 9,
    "sqlite": 12,
    "consul": 6,
    "zookeeper": 6,
    "kubernetes": 3,
    "consul-5": 3,
    "etcd-5": 3,
    "zookeeper-5": 3,
}
"""How many each service gets for each seed. The slowest start first."""
RESULTS = Path(__file__).with_name("results.jsonl")


def parse():
    parser = argparse.ArgumentParser(prog="scripts/faults", description=__doc__)
    parser.add_argument("services", nargs="*", metavar="SERVICE", help=f"default: all of {', '.join(STORMS)}")
    parser.add_argument("--seed", type=int, nargs="+", default=[1], help="each service has one run for each seed")
    parser.add_argument("--storms", type=int, help=f"of {STORM} faults each; default: depends on the service")
    parser.add_argument("--jobs", type=int, default=8, help="how many clusters run at once")
    parser.add_argument("--output", type=Path, default=ROOT / "build/faults", help="for histories, logs and pictures")
    parser.add_argument("--publish", action="store_true", help="add each run to docs/faults.md as it ends")
    parser.add_argument("--resume", action="store_true", help="leave out the runs that are published already")
    options = parser.parse_args()
    if unknown := set(options.services) - set(STORMS):
        parser.error(f"unknown service {min(unknown)!r}: choose from {', '.join(STORMS)}")
    if os.getuid():
        parser.error("making network namespaces needs root")
    return options


def judge(folder, failure):
    """Print the verdict and draw the picture. Returns the history, unless the run broke off and found nothing."""
    events = History(folder / "history.jsonl").read()
    if failure:
        print(f"{folder.name}: {failure}", file=sys.stderr)
    if not select(events, "end"):
        return None
    violations = checker.check(events)
    timeline.draw(events, violations, folder / "timeline.png")
    faults, minutes = len(select(events, "fault")), (events[-1].at - events[0].at) / 60
    verdict = f"{len(violations)} violations, {len(select(events, 'child hung'))} forked children hung"
    print(f"{folder}: {faults} faults in {minutes:.1f} minutes, {verdict}", file=sys.stderr)
    for violation in violations[:10]:
        print(f"  {violation.rule} at {violation.at:.3f}: {violation.text}", file=sys.stderr)
    return events if violations or not failure else None


def main():
    options, began = parse(), now()
    published, output = report.Results(RESULTS), options.output.resolve()
    plan = dict.fromkeys((service, seed) for seed in options.seed for service in options.services or STORMS)
    plan = [run for run in plan if not (options.resume and run in published.runs)]
    summaries = []

    def run(service, seed):
        storms = options.storms or STORMS[service]
        isolated(seeded, service, output / f"{service}.{seed}", seed=seed, storms=storms, size=STORM)

    with ThreadPoolExecutor(options.jobs) as pool:
        runs = {pool.submit(run, *each): each for each in plan}
        try:
            for finished in as_completed(runs):
                service, seed = runs[finished]
                if events := judge(output / f"{service}.{seed}", finished.exception()):
                    summaries.append(report.summary(events, seed))
                    if options.publish:
                        published.publish(summaries[-1], ROOT / "docs/faults.md")
        except KeyboardInterrupt:
            os._exit(130)  # the clusters die with this process, and the pool would wait for them

    print(report.render(summaries))
    print(f"{len(summaries)} of {len(plan)} runs, in {(now() - began) / 60:.0f} minutes.")
    return int(len(summaries) < len(plan) or any(each["violations"] for each in summaries))


if __name__ == "__main__":
    sys.exit(main())
