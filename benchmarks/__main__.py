import argparse

from benchmarks import report
from benchmarks.scenarios import EVERY, SCENARIOS, TTL
from tests.servers import service_class
from tests.servers.redis import Redis

parser = argparse.ArgumentParser("scripts/benchmark", description="Prints its results as Markdown.")
parser.add_argument("--service", action="append", choices=EVERY, help="only this one; may be repeated")
parser.add_argument("--scenario", action="append", choices=SCENARIOS, help="only this one; may be repeated")
parser.add_argument("--scale", type=int, default=1, help="so many times the threads, processes, leases and partitions")
parser.add_argument("--chart", metavar="PNG", help="draw the headline figures of a whole run")
options = parser.parse_args()

results = {}
for name in options.service or EVERY:
    chosen = [run for each, (on, run) in SCENARIOS.items() if name in on and each in (options.scenario or SCENARIOS)]
    if chosen:
        print(f"\n### {report.NAMES[name]}\n\n{report.HEADER}", flush=True)
    for run in chosen:
        with service_class(name)() as service:  # a fresh one, which no earlier scenario has filled
            if isinstance(service, Redis):  # the tests turn the guard off, which saves a check at each grant
                service.query = f"restart_guard={TTL}"
            for result in run(service, name, options.scale):
                results.setdefault(name, []).append(result)
                print(report.row(result), flush=True)
if options.chart:
    report.chart(results, options.chart)
