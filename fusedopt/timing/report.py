"""The return type of `compare`, and its text format."""

from __future__ import annotations

from dataclasses import dataclass

COLUMN_HEADERS = ("step", "ms", "speed-up", "GB/s", "of copy", "launches", "state MB", "peak MB")


@dataclass(frozen=True)
class Row:
    """The measurements of one contender."""

    name: str
    seconds: float
    """The minimum step time, from the call until the device is synchronized."""
    speedup: float
    """This row's `seconds` divided by fusedopt's. For "torch-compiled", the divisor is fusedopt's compiled step."""
    bytes_moved: int | None
    """The memory traffic of a single pass over this contender's tensors, or None if any gradient is sparse."""
    launches: int | None
    """The number of GPU kernels and copies per step, or None if they were not counted."""
    state_bytes: int
    peak_bytes: int
    """The total size of the trainable weights, their gradients, the state and the step's temporaries."""
    differences: tuple[str, ...]
    """How this contender's computation differs from fusedopt's."""


@dataclass(frozen=True, repr=False)
class Report:
    """The results of `compare`, whose `repr` is a table. `rows[0]` is fusedopt."""

    title: str
    rows: tuple[Row, ...]
    copy_bandwidth: float
    """The bytes read plus written per second by a large copy on the same device."""
    notes: tuple[str, ...]

    def _format_row(self, row: Row) -> tuple[str, ...]:
        bandwidth = (row.bytes_moved or 0) / row.seconds
        return (
            row.name + " *" * bool(row.differences),
            _format_number(row.seconds * 1e3),
            "-" if row is self.rows[0] else f"{row.speedup:.2f}x",
            _format_number(bandwidth / 1e9) if bandwidth else "-",
            f"{bandwidth / self.copy_bandwidth:.0%}" if bandwidth else "-",
            "-" if row.launches is None else f"{row.launches:,}",
            _format_number(row.state_bytes / 1e6),
            _format_number(row.peak_bytes / 1e6),
        )

    def __repr__(self) -> str:
        table = [COLUMN_HEADERS, *map(self._format_row, self.rows)]
        name_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = ["  ".join([name.ljust(name_width), *map(str.rjust, values, widths)]) for name, *values in table]
        footnotes = dict.fromkeys(f"* torch {difference}." for row in self.rows for difference in row.differences)
        legend = f"Speed-up is fusedopt's over that row. A large copy moves {self.copy_bandwidth / 1e9:,.0f} GB/s."
        return "\n".join([self.title, "", *lines, "", legend, *footnotes, *self.notes])


def _format_number(value: float) -> str:
    """Format `value` with at least three significant digits, but at most three decimal places."""
    decimal_count = sum(0 < value < limit for limit in (100, 10, 1))
    return f"{value:,.{decimal_count}f}"
