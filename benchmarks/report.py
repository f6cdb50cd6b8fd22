"""Convert a `cells.jsonl` file to a Markdown report and plots in the same directory."""

import argparse
import json
import statistics
from collections import defaultdict
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

type Cell = dict[str, Any]
"""One line of `cells.jsonl`."""
type Case = dict[str, Cell]
"""Cells by contender name."""
type Suite = dict[str, Case]
"""Cases by ID."""

TIE_FACTOR = 1.1
"""Two times whose ratio is within this factor are reported as level."""


class Results(NamedTuple):
    suites: dict[str, Suite]
    untimed_cells: list[Cell]
    """The skipped and the failed cells."""


class RankedCase(NamedTuple):
    speedup: float
    case: Case


def load_results(cells_path: Path) -> Results:
    """Parse `cells_path`. If a cell occurs in several runs, use the one with the minimum wall time."""
    cells = list(map(json.loads, cells_path.read_text().splitlines()))
    get_key = itemgetter("suite", "case", "contender")
    launch_counts = {get_key(cell): cell["launches"] for cell in cells if "launches" in cell}
    suites = defaultdict(lambda: defaultdict(dict))
    for cell in filter(lambda cell: "wall" in cell, cells):
        if get_key(cell) in launch_counts:
            cell["launches"] = launch_counts[get_key(cell)]
        case = suites[cell["suite"]][cell["case"]]
        previous_cell = case.get(cell["contender"], cell)
        case[cell["contender"]] = min(cell, previous_cell, key=itemgetter("wall"))
    return Results(suites, [cell for cell in cells if "skipped" in cell or "failed" in cell])


def is_fusedopt(contender: str) -> bool:
    return contender.startswith("fusedopt")


def is_eager(contender: str) -> bool:
    """heavyball and torchao call `torch.compile` internally."""
    return not contender.endswith(("compiled", "graph", "heavyball", "torchao"))


def find_fastest_peer(case: Case, *, eager: bool, equal_work: bool | None = None) -> Cell | None:
    """Return the fastest eager or compiled peer. `equal_work`, unless None, filters by the `difference` field."""
    peers = [cell for name, cell in case.items() if not is_fusedopt(name) and is_eager(name) == eager]
    matching_peers = [cell for cell in peers if equal_work in (None, not cell["difference"])]
    return min(matching_peers, key=itemgetter("wall"), default=None)


def format_milliseconds(seconds: float) -> str:
    decimal_count = sum(seconds < limit for limit in (0.1, 0.01, 0.001))
    return f"{seconds * 1e3:.{decimal_count}f}"


def format_speedup(fused_cell: Cell, peer_cell: Cell | None) -> str:
    if peer_cell is None:
        return ""
    footnote_mark = " *" if peer_cell["difference"] else ""
    return f"{peer_cell['wall'] / fused_cell['wall']:.2f}x {peer_cell['contender']}{footnote_mark}"


def format_compiled_speedup(case: Case) -> str:
    """Compare like with like: a peer that the user compiles or captures is set against the same form of fusedopt."""
    peer_cell = find_fastest_peer(case, eager=False)
    form = peer_cell["contender"].rpartition("-")[2] if peer_cell else ""
    fused_cell = case.get(f"fusedopt-{form}") if form in ("compiled", "graph") else case["fusedopt"]
    return format_speedup(fused_cell, peer_cell) if fused_cell else ""


def make_summary_row(case: Case, equal_work: bool) -> dict[str, str]:
    fused_cell = case["fusedopt"]
    eager_peer = find_fastest_peer(case, eager=True, equal_work=equal_work)
    variant_names = [name for name in case if is_fusedopt(name) and name != "fusedopt"]
    return {
        "case": fused_cell["case"],
        "suite": fused_cell["suite"],
        "ms": format_milliseconds(fused_cell["wall"]),
        "over the best eager peer": format_speedup(fused_cell, eager_peer),
        "compiled, over the best compiled peer": format_compiled_speedup(case),
        "ms of other forms": ", ".join(f"{format_milliseconds(case[name]['wall'])} {name}" for name in variant_names),
    }


def render_ranking(cases: list[Case], equal_work: bool) -> list[str]:
    """Return the paragraphs that rank `cases` by ascending speedup over the eager peer that `equal_work` selects."""
    ranking = [
        RankedCase(peer_cell["wall"] / case["fusedopt"]["wall"], case)
        for case in cases
        if (peer_cell := find_fastest_peer(case, eager=True, equal_work=equal_work))
    ]
    if not ranking:
        return []
    ranking.sort(key=lambda entry: entry.speedup)
    speedups = [entry.speedup for entry in ranking]
    faster_count = sum(speedup > TIE_FACTOR for speedup in speedups)
    slower_count = sum(speedup < 1 / TIE_FACTOR for speedup in speedups)
    tie_count = len(speedups) - faster_count - slower_count
    return [
        f"## Against the best eager peer at {'equal' if equal_work else 'other'} work",
        f"Cases: {faster_count} ahead, {tie_count} level (within 10%), {slower_count} behind. "
        f"The median speed-up is {statistics.median(speedups):.2f}x. The worst come first.",
        render_table([make_summary_row(entry.case, equal_work) for entry in ranking]),
    ]


def make_detail_row(cell: Cell) -> dict[str, str]:
    row = {key: cell[key] for key in ("case", "contender")}
    row |= {f"{key} ms": format_milliseconds(cell[key]) for key in ("wall", "host", "device", "first") if key in cell}
    for time_key in ("wall", "device"):
        if cell["bytes"] and time_key in cell:
            bandwidth = cell["bytes"] / cell[time_key]
            row[f"GB/s by {time_key} (of copy)"] = f"{bandwidth / 1e9:.1f} ({bandwidth / cell['copy']:.0%})"
    if "tokens" in cell:
        row["tokens/s"] = f"{cell['tokens'] / cell['wall']:.0f}"
    if "optimizer" in cell:
        row["optimizer"] = f"{cell['optimizer'] / cell['wall']:.0%}"
    if "launches" in cell:
        row["launches"] = str(cell["launches"])
    size_keys = {"state MB": "state", "extra MB": "memory"}
    return row | {header: f"{cell[key] / 1e6:.2f}" for header, key in size_keys.items() if key in cell}


def render_table(rows: list[dict[str, str]]) -> str:
    """Return a Markdown table of `rows`, omitting empty columns."""
    nonempty_headers = {header for row in rows for header, text in row.items() if text}
    rows = [{header: text for header, text in row.items() if header in nonempty_headers} for row in rows]
    return tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)


def render_untimed_cells(untimed_cells: list[Cell]) -> str:
    """Return a Markdown list with one item per contender and reason."""
    case_ids_by_reason = defaultdict(set)
    for cell in untimed_cells:
        outcome = "skipped" if "skipped" in cell else "failed"
        case_ids_by_reason[f"{cell['contender']} {outcome}: {cell[outcome]}"].add(cell["case"])
    return "\n".join(f"- {reason} (cells: {len(case_ids)})" for reason, case_ids in sorted(case_ids_by_reason.items()))


def render_summary(cells_path: Path) -> str:
    """Return a Markdown report that compares fusedopt with the fastest peer in each case."""
    results = load_results(cells_path)
    all_cases = [case for suite in results.suites.values() for case in suite.values()]
    timed_cells, paragraphs = [cell for case in all_cases for cell in case.values()], []
    if timed_cells:
        bandwidths = [round(cell["copy"] / 1e9) for cell in timed_cells]
        bandwidth_range = " to ".join(map(str, sorted({min(bandwidths), max(bandwidths)})))
        paragraphs += [
            f"{timed_cells[0]['machine']}. Copy bandwidth {bandwidth_range} GB/s.",
            "Times are fusedopt's, in milliseconds with the host included. "
            "A speed-up is a peer's time over fusedopt's. "
            "To repeat a case, pass its name to `python -m benchmarks OUTPUT_DIRECTORY --size full -k`.",
        ]
    cases = [case for case in all_cases if "fusedopt" in case]
    paragraphs += render_ranking(cases, equal_work=True) + render_ranking(cases, equal_work=False)
    if unranked_cases := [case for case in cases if not find_fastest_peer(case, eager=True)]:
        rows = [make_summary_row(case, equal_work=True) for case in unranked_cases]
        paragraphs += ["## With no eager peer", render_table(rows)]
    footnotes = {f"- {cell['contender']}: {text}" for cell in timed_cells for text in split_differences(cell)}
    if footnotes:
        paragraphs += ["## Where a peer, marked *, does other work", "\n".join(sorted(footnotes))]
    if results.untimed_cells:
        paragraphs += ["## Not timed", render_untimed_cells(results.untimed_cells)]
    return "\n\n".join(paragraphs) + "\n"


def split_differences(cell: Cell) -> list[str]:
    return [difference for difference in cell["difference"].split("; ") if difference]


def render_details(cells_path: Path) -> str:
    """Return one Markdown table per suite, with all measurements of each cell."""
    paragraphs = []
    for suite_name, suite in load_results(cells_path).suites.items():
        rows = [make_detail_row(cell) for case in suite.values() for cell in case.values()]
        paragraphs += [f"## {suite_name}", render_table(rows)]
    return "\n\n".join(paragraphs) + "\n"


def write_report(cells_path: Path) -> str:
    """Write `report.md` and the plots to the directory of `cells_path`, and return the text of the report."""
    from . import plots  # imported lazily, so that the GPU check does not require matplotlib

    plots.save_plots(load_results(cells_path).suites.get("step", {}), cells_path.parent)
    cells_path.with_name("report.md").write_text(summary := render_summary(cells_path))
    return summary


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("cells_path", type=Path)
    parser.add_argument("--details", action="store_true", help="print all measurements of each cell; write no files")
    args = parser.parse_args()
    print((render_details if args.details else write_report)(args.cells_path), end="")
