"""The results as Markdown and as a chart."""

from statistics import median

from benchmarks.scenarios import Figures

NAMES = {
    "redis": "Redis",
    "etcd": "etcd",
    "zookeeper": "ZooKeeper",
    "consul": "Consul",
    "sqlite": "SQLite",
    "postgresql": "PostgreSQL",
    "kubernetes": "Kubernetes",
    "sentinel": "Redis Sentinel",
    "cluster": "Redis Cluster",
    "redlock": "Redlock",
}
HEADER = "| work | leaderlib | others, and how many times better leaderlib is |\n| --- | --- | --- |"


def number(value):
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def row(result):
    if isinstance(result, Figures):
        return f"| {result.work} | {'; '.join(f'{number(value)} {unit}' for unit, value in result.values.items())} |  |"
    (_, ours), *others = result.samples.items()
    cells = []
    for name, theirs in others:
        better = (lambda a, b: a / b) if result.unit == "pairs/s" else (lambda a, b: b / a)
        paired = len(theirs) == len(ours)
        ratios = sorted(map(better, ours, theirs)) if paired else [better(median(ours), median(theirs))]
        trim = len(ratios) // 4
        spread = f" ({number(ratios[trim])} to {number(ratios[-1 - trim])})" * (len(ratios) > 1)
        cells.append(f"{name} {number(median(theirs))}: **{number(median(ratios))}x**{spread}")
    return f"| {result.work} | {number(median(ours))} {result.unit} | {'; '.join(cells)} |"


def chart(results, path):
    from matplotlib import pyplot

    services = ["redis", "etcd", "zookeeper", "consul"]
    works = {
        "uncontended": "higher",
        "release to next holder": "lower",
        "kill -9 to next holder, fast_failover": "lower",
    }
    figure, grid = pyplot.subplots(len(works), len(services), figsize=(13, 6), layout="constrained")
    for line, (work, better) in zip(grid, works.items(), strict=True):
        for axes, service in zip(line, services, strict=True):
            result = next(each for each in results[service] if each.work == work)
            values = {name: median(samples) for name, samples in result.samples.items()}
            colours = [{"leaderlib": "#1b7f5c", "floor": "#dddddd"}.get(name, "#8a94a6") for name in values]
            bars = axes.barh(list(values), list(values.values()), color=colours)
            axes.bar_label(bars, list(map(number, values.values())), padding=3, fontsize=8)
            axes.set_title(f"{NAMES[service]}: {work.partition(',')[0]}\n{result.unit}, {better} is better", fontsize=9)
            axes.set(xticks=[], xlim=(0, 1.3 * max(values.values())))
            axes.tick_params(labelsize=8, length=0)
            axes.invert_yaxis()
            axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=90)
