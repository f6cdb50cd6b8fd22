"""Plots of the step suite: bandwidth by tensor size, and time and memory for real models."""

from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from .report import Cell, Suite, format_milliseconds, is_fusedopt, split_differences
from .workloads import LOG2_NUMELS, WORKLOADS

CONTENDER_COLORS = {
    "fusedopt": "#d55e00",
    "torch-fused": "#0072b2",
    "torch-fused-fp32": "#003f63",
    "torch-foreach": "#56b4e9",
    "torch-loop": "#999999",
    "torch-compiled": "#009e73",
    "torch-graph": "#00553e",
    "bitsandbytes": "#cc79a7",
    "torchao": "#7b4fa3",
    "flashoptim": "#b8a600",
}
"""Only these contenders are plotted, in this order."""
WORKLOAD_TITLES = {"gpt2": "GPT-2", "resnet50": "ResNet-50", "llama-1b": "Llama 3.2 1B"}
JOB_TITLES = {
    "sgd": "SGD with momentum",
    "rmsprop": "RMSprop",
    "adamw": "AdamW",
    "adamw-clip": "AdamW with clipping",
    "adamw-bf16-stochastic": "AdamW in bf16",
    "adamw-bf16-int8": "AdamW in bf16, 8-bit state",
}
BANDWIDTH_JOBS = ("sgd", "rmsprop", "adamw")
MAX_BAR_RATIO = 6
"""Time bars are truncated at this multiple of fusedopt's longest, so that an outlier does not set the axis range."""
JOB_SPACING = 0.3
"""The vertical gap after the bars of a job, in rows."""


class Bar(NamedTuple):
    y: float
    cell: Cell
    fused_cell: Cell
    """fusedopt's cell in the same case."""

    @property
    def peak_gigabytes(self) -> float:
        return (self.cell["tensors"] + self.cell["state"] + self.cell["memory"]) / 1e9


def plot_bandwidth(suite: Suite) -> Figure | None:
    """Plot bandwidth by tensor size, with one panel for each job that has results for at least two sizes."""
    cases_by_job = {}
    for job in BANDWIDTH_JOBS:
        cases_by_size = {size: case for size in LOG2_NUMELS if (case := suite.get(f"one-{size}/{job}"))}
        if len(cases_by_size) > 1:
            cases_by_job[job] = cases_by_size
    if not cases_by_job:
        return None
    cells = [cell for cases in cases_by_job.values() for case in cases.values() for cell in case.values()]
    copy_bandwidth, lines_by_label = max(cell["copy"] for cell in cells) / 1e9, {}
    figure = Figure((max(7, 3.6 * len(cases_by_job)), 4.2), layout="constrained")
    (panels,) = figure.subplots(1, len(cases_by_job), sharey=True, squeeze=False)
    for axes, (job, cases_by_size) in zip(panels, cases_by_job.items(), strict=True):
        for contender, color in CONTENDER_COLORS.items():
            cells_by_size = {size: case[contender] for size, case in cases_by_size.items() if contender in case}
            if cells_by_size:
                log2_numels = [LOG2_NUMELS[size] for size in cells_by_size]
                bandwidths = [cell["bytes"] / cell["wall"] / 1e9 for cell in cells_by_size.values()]
                style = {"linewidth": 2.4, "zorder": 3} if is_fusedopt(contender) else {"linewidth": 1.4}
                (lines_by_label[contender],) = axes.plot(log2_numels, bandwidths, ".-", color=color, **style)
        copy_line = axes.axhline(copy_bandwidth, color="black", linestyle="--", linewidth=1)
        axes.set_xticks([LOG2_NUMELS[size] for size in cases_by_size], list(cases_by_size), fontsize=8)
        axes.set(title=JOB_TITLES[job], xlabel="fp32 elements in one tensor", yscale="log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("GB/s (bytes of one pass / time)")
    lines_by_label[f"a large copy, {copy_bandwidth:,.0f} GB/s"] = copy_line
    note = "A step can pass the copy while it fits in the cache, and on a CPU because it writes where it has just read."
    legend_options = {"loc": "outside lower center", "ncols": 6, "frameon": False, "title_fontsize": 9}
    figure.legend(lines_by_label.values(), lines_by_label, title=note, **legend_options)
    figure.suptitle(cells[0]["machine"], fontsize=10)
    return figure


def plot_workload(suite: Suite, workload: str) -> Figure | None:
    """Plot a time bar and a memory bar per contender, grouped by job. Jobs without a peer are omitted."""
    bars, job_titles_by_y, total_height = [], {}, 0.0
    for job, title in JOB_TITLES.items():
        case = suite.get(f"{workload}/{job}", {})
        contenders = [name for name in CONTENDER_COLORS if name in case]
        if "fusedopt" in contenders and len(contenders) > 1:
            job_titles_by_y[total_height] = title
            bars += [Bar(total_height + row, case[name], case["fusedopt"]) for row, name in enumerate(contenders, 1)]
            total_height += 1 + len(contenders) + JOB_SPACING
    if not bars:
        return None
    figure = Figure((9, 1.7 + 0.18 * total_height), layout="constrained")
    time_axes, memory_axes = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    max_fused_seconds = max(bar.fused_cell["wall"] for bar in bars)
    max_seconds = min(max(bar.cell["wall"] for bar in bars), MAX_BAR_RATIO * max_fused_seconds)
    footnotes = list(dict.fromkeys(difference for bar in bars for difference in split_differences(bar.cell)))
    tick_labels = []
    for bar in bars:
        contender, seconds, difference = bar.cell["contender"], bar.cell["wall"], bar.cell["difference"]
        is_peer, hatch = bar.cell is not bar.fused_cell, "///" if difference else ""
        bar_style = {"color": CONTENDER_COLORS[contender], "hatch": hatch, "edgecolor": "white", "height": 0.9}
        text_style = {"va": "center", "fontsize": 8.5, "weight": "normal" if is_peer else "bold"}
        bar_length, truncation_mark = min(seconds, max_seconds) * 1e3, "… " if seconds > max_seconds else ""
        speedup = f"  ({seconds / bar.fused_cell['wall']:.1f}x)" if is_peer else ""
        time_axes.barh(bar.y, bar_length, **bar_style)
        time_axes.text(bar_length, bar.y, f" {truncation_mark}{format_milliseconds(seconds)}{speedup}", **text_style)
        memory_axes.barh(bar.y, bar.peak_gigabytes, **bar_style)
        memory_axes.text(bar.peak_gigabytes, bar.y, f" {bar.peak_gigabytes:.2f}", **text_style)
        footnote_numbers = ",".join(str(number) for number, text in enumerate(footnotes, 1) if text in difference)
        tick_labels.append(f"{contender} [{footnote_numbers}]" if footnote_numbers else contender)
    time_axes.set_yticks([bar.y for bar in bars], tick_labels, fontsize=8.5)
    for y, title in job_titles_by_y.items():
        time_axes.text(0, y, title, va="center", weight="bold", fontsize=9.5)
    time_axes.set(xlim=(0, 1.3e3 * max_seconds), ylim=(bars[-1].y + 0.8, -0.8))
    time_axes.set_xlabel("Milliseconds for a step (and fusedopt's speed-up)")
    max_gigabytes = max(bar.peak_gigabytes for bar in bars)
    memory_axes.set(xlim=(0, 1.2 * max_gigabytes), xlabel="Peak GB, with weights and gradients")
    for axes in (time_axes, memory_axes):
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
    model_description = f"{WORKLOAD_TITLES[workload]}'s {WORKLOADS[workload].numel / 1e6:,.0f} M parameters"
    machine = bars[0].cell["machine"]
    figure.suptitle(f"An optimizer step on {model_description}. Shorter is better.\n{machine}", fontsize=11)
    if footnotes:
        footnote_line = "   ".join(f"[{number}] {text}" for number, text in enumerate(footnotes, 1))
        figure.supxlabel(f"A hatched peer does other work:\n{footnote_line}", fontsize=8.5)
    return figure


def save_plots(suite: Suite, output_directory: Path) -> None:
    """Save each plot for which `suite` has enough cells."""
    figures = {"bandwidth": plot_bandwidth(suite)}
    figures |= {workload: plot_workload(suite, workload) for workload in WORKLOAD_TITLES}
    for name, figure in figures.items():
        if figure:
            figure.savefig(output_directory / f"{name}.png", dpi=110)
