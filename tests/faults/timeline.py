"""Draws a history: who was promised each name, and what was done to each process meanwhile."""

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from tests.faults import checker
from tests.faults.history import select
from tests.faults.schedule import ACTS, CONDITIONS, REFUSALS

WINDOW = 60
CLIENTS = ["#0072b2", "#e69f00", "#009e73"]
FAULTS = {"kill": "#333333", "wipe": "#333333", "freeze": "#9ad0f0", "step": "#d9c8f0"}
NETWORK = "#f2b8a8"
OTHER = "#f0e442"
OPERATIONS = ACTS | CONDITIONS | REFUSALS | {"fork client"}


def draw(events, violations, path):
    """The first minute, or the one around the first violation."""
    origin, [setup] = select(events, "promise")[0].at, select(events, "setup")
    left = max(violations[0].at - origin - WINDOW / 2, 0) if violations else 0
    right = min(left + WINDOW, events[-1].at - origin)
    clients = sorted({event.client for event in select(events, "started")})
    victims = {victim for fault in select(events, "fault") for victim in _lanes(fault)}
    lanes = [*setup.duties, *sorted(victims.union(clients))]
    colours = dict(zip(clients, CLIENTS, strict=False))
    figure = Figure(figsize=(12, 1.6 + 0.36 * len(lanes)), layout="constrained")
    axes = figure.subplots()

    def bar(lane, start, end, colour, label="", row=0, rows=1):
        start, end, height = max(start - origin, left), min(end - origin, right), 0.8 / rows
        top = lanes.index(lane) - 0.4 + row * height
        if start < end:
            axes.broken_barh([(start, end - start)], (top, height), color=colour, linewidth=0.2)
            if label and rows < 3 and end - start > len(label) * (right - left) / 170:
                ink = "white" if colour == FAULTS["kill"] else "black"
                axes.text((start + end) / 2, top + height / 2, label, ha="center", va="center", size=7, color=ink)

    for name, terms in checker.terms(events).items():
        for term in terms if checker.duty_of(name) in lanes else ():
            bar(checker.duty_of(name), term.start, term.end, colours[term.client])
    for victim in victims:
        for start, end, kind, row, rows in _stacked(events, victim):
            label = kind.replace(" client", "").replace(" server", "")
            bar(
                victim,
                start,
                end,
                OTHER if kind in OPERATIONS else FAULTS.get(label.split()[0], NETWORK),
                label,
                row,
                rows,
            )
    for event in select(events, "fenced"):
        axes.plot(event.at - origin, lanes.index("ledger"), "kx")
    for event in select(events, "healed"):
        axes.axvline(event.at - origin, color="black", linestyle=":", linewidth=1)
    for violation in violations:
        axes.axvline(violation.at - origin, color="red", linewidth=1.5)

    axes.axhline(len(setup.duties) - 0.5, color="grey", linewidth=0.8)
    axes.set(xlim=(left, right), ylim=(len(lanes) - 0.4, -0.6), xlabel="seconds")
    axes.set_yticks(range(len(lanes)), lanes)
    verdict = f"{len(violations)} violations, the first: {violations[0].rule}" if violations else "no violation"
    axes.set_title(f"{setup.service}: valid leases above, faults below ({verdict})", loc="left", size=11)
    key = [Patch(color=colour, label=f"{client} holds") for client, colour in colours.items()]
    names = {"killed": FAULTS["kill"], "frozen": FAULTS["freeze"], "clock": FAULTS["step"], "network": NETWORK}
    names["other"] = OTHER
    key += [Patch(color=colour, label=label) for label, colour in names.items()]
    key += [Line2D([], [], color="black", marker="x", linestyle="", label="write fenced off")]
    key += [Line2D([], [], color="black", linestyle=":", label="healed")]
    figure.legend(handles=key, loc="outside lower center", ncols=len(key), frameon=False, fontsize=9)
    figure.savefig(path, dpi=90)


def _lanes(fault):
    return fault.victims or ["service"]


def _stacked(events, victim):
    """A victim's faults as start, end, kind, row and number of rows, so that none hides another."""
    mended = {event.number: event.at for event in select(events, "mended")}
    piles = []
    for fault in select(events, "fault"):
        if victim in _lanes(fault):
            taken = {row for _, end, _, row in piles[-1] if end > fault.at} if piles else set()
            if not taken:
                piles.append([])
            row = min(set(range(len(taken) + 1)) - taken)
            piles[-1].append((fault.at, mended.get(fault.number, events[-1].at), fault.fault, row))
    return [(*span, 1 + max(row for *_, row in pile)) for pile in piles for span in pile]
