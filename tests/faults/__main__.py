"""Run real clusters and clients under a seeded schedule of faults, and check that no name ever had two holders."""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from leaderlib.clock import now
from tests.faults import checker, report, timeline
from tests.faults.isolation import isolated
from tests.faults.trial import seeded
from tests.servers.base import ROOT

STORM = 12
STORMS = {
    "consul": 9,
    "consul-5": 8,
    "zookeeper": 16,
    "zookeeper-5": 12,
    "etcd": 20,
    "etcd-5": 14,
    "redis": 20,
    "sentinel": 8,
    "cluster": 8,
    "kubernetes": 6,
    "redlock": 8,
    "postgresql": 8,
    "sqlite": 8,
}
"""How many each service gets. The slowest start first."""


def parse():
    parser = argparse.ArgumentParser(prog="scripts/faults", description=__doc__)
    parser.add_argument("services", nargs="*", metavar="SERVICE", help=f"default: all of {', '.join(STORMS)}")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--storms", type=int, help=f"of {STORM} faults each; default: depends on the service")
    parser.add_argument("--jobs", type=int, default=7, help="how many clusters run at once")
    parser.add_argument("--output", type=Path, default=ROOT / "build/faults", help="for histories, logs and pictures")
    parser.add_argument("--publish", action="store_true", help="write the table into docs/faults.md")
    options = parser.parse_args()
    if unknown := set(options.services) - set(STORMS):
        parser.error(f"unknown service {min(unknown)!r}: choose from {', '.join(STORMS)}")
    if os.getuid():
        parser.error("making network namespaces needs root")
    return options


def judge(service, events, folder):
    """Print the verdict and draw the picture. Says whether all is well."""
    violations = checker.check(events)
    timeline.draw(events, violations, folder / "timeline.png")
    print(f"{service}: {len(violations)} violations; see {folder / 'timeline.png'}", file=sys.stderr)
    for violation in violations[:10]:
        print(f"  {violation.rule} at {violation.at:.3f}: {violation.text}", file=sys.stderr)
    return not violations


def main():
    options, began = parse(), now()
    services, output = list(dict.fromkeys(options.services or STORMS)), options.output.resolve()
    histories, passed = {}, 0

    def run(service):
        storms = options.storms or STORMS[service]
        return isolated(seeded, service, output / service, seed=options.seed, storms=storms, size=STORM)

    with ThreadPoolExecutor(options.jobs) as pool:
        runs = {pool.submit(run, service): service for service in services}
        try:
            for finished in as_completed(runs):
                service = runs[finished]
                if error := finished.exception():
                    print(f"{service}: {error}", file=sys.stderr)
                else:
                    histories[service] = finished.result()
                    passed += judge(service, histories[service], output / service)
        except KeyboardInterrupt:
            os._exit(130)  # the clusters die with this process, and the pool would wait for them

    command = ["scripts/faults", *options.services, f"--seed {options.seed}"]
    command += [f"--storms {options.storms}"] if options.storms else []
    text = report.render(dict(sorted(histories.items())), " ".join(command), (now() - began) / 60)
    print(text)
    if options.publish and len(histories) == len(services):
        report.publish(text, ROOT / "docs/faults.md")
    return 0 if passed == len(services) else 1


if __name__ == "__main__":
    sys.exit(main())
