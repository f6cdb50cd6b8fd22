"""The table that `explain()` returns."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..param_groups import Groups, RuleOptimizer, list_params, list_trainable_params
from ..state.formats import MASTER_BITS_KEY
from ..tensors import shards
from ..tensors.overlap import find_overlapping, get_memory_ranges
from .bucket import Bucket
from .bucket_key import OVERLAP_FALLBACK_REASON, BucketKey, compute_bucket_key
from .param_list import ParamList
from .trace_cache import TraceCache
from .tracing import Trace
from .validation import get_step_config

COLUMN_HEADINGS = ("device", "dtype", "tensors", "elements", "backend", "launches", "state bytes", "reason")
MAX_NAMES_PER_REASON = 10


class ParamSummary(NamedTuple):
    row_key: object
    """Parameters with equal keys and dtypes share a row of the table."""
    name: str
    param: Tensor
    backend: str
    fallback_reason: str
    launch_count: int = 1
    state_bytes: int = 0
    dtype_suffix: str = ""


def explain_buckets(param_list: ParamList, groups: Groups, buckets: Sequence[Bucket], footer: str) -> str:
    params, launch_counts = list_params(groups), Counter(bucket.key for bucket in buckets)
    summaries = (
        _summarize_param(
            param_list.format_name(groups, i), params[i], bucket.key, bucket.trace, launch_counts[bucket.key]
        )
        for bucket in buckets
        for i in bucket.param_indices
    )
    return format_table(summaries, footer)


def explain_before_first_step(optimizer: RuleOptimizer, traces: TraceCache) -> str:
    members, summaries = list_trainable_params(optimizer.param_groups), []
    aliased_indices = find_overlapping(
        get_memory_ranges(enumerate(shards.to_local(member.param) for member in members))
    )
    for i, member in enumerate(members):
        param, name = member.param, member.format_name(optimizer.param_groups)
        trace, _ = traces.get_default_trace(optimizer, param, member.group, name)
        key = compute_bucket_key(param, param, trace, get_step_config(optimizer), name)
        if i in aliased_indices:
            key = key._replace(backend="torch", fallback_reason=OVERLAP_FALLBACK_REASON)
        summaries.append(_summarize_param(name, param, key, trace))
    return format_table(summaries, "There has been no step, so this assumes gradients that are like their parameters.")


def _summarize_param(name: str, param: Tensor, key: BucketKey, trace: Trace, launch_count: int = 1) -> ParamSummary:
    signature, specs = trace.signature, trace.schema.specs
    state_dtypes = [spec.format.dtype for spec in specs if spec.key != MASTER_BITS_KEY]
    role_dtypes = dict.fromkeys([("grad", signature.grad_dtype), *(("state", dtype) for dtype in state_dtypes)])
    suffixes = [
        f" ({role} {_format_dtype(dtype)})" for role, dtype in role_dtypes if dtype is not signature.param_dtype
    ]
    suffixes += [" (master)"] * (MASTER_BITS_KEY in key.state_keys) + [" (shards)"] * bool(key.sharding)
    state_bytes = sum(spec.get_nbytes(shards.to_local(param)) for spec in specs)
    return ParamSummary(
        key, name, param, key.backend, key.fallback_reason, launch_count, state_bytes, "".join(suffixes)
    )


def format_table(summaries: Iterable[ParamSummary], footer: str = "") -> str:
    summaries_by_row: dict[object, list[ParamSummary]] = defaultdict(list)
    names_by_reason: dict[str, list[str]] = defaultdict(list)
    for summary in summaries:
        summaries_by_row[summary.row_key, summary.param.dtype].append(summary)
        if summary.fallback_reason:
            names_by_reason[summary.fallback_reason].append(summary.name)
    rows = [COLUMN_HEADINGS, *map(_format_row, summaries_by_row.values())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    for reason, names in names_by_reason.items():
        omitted_count = len(names) - MAX_NAMES_PER_REASON
        suffix = f", and {omitted_count:,} more" if omitted_count > 0 else ""
        lines.append(f"Not fused ({reason}): {', '.join(names[:MAX_NAMES_PER_REASON])}{suffix}")
    return "\n".join([*lines, *filter(None, [footer])])


def _format_row(summaries: list[ParamSummary]) -> tuple[str, ...]:
    first = summaries[0]
    return (
        str(first.param.device),
        _format_dtype(first.param.dtype) + first.dtype_suffix,
        f"{len(summaries):,}",
        f"{sum(shards.to_local(summary.param).numel() for summary in summaries):,}",
        first.backend,
        "-" if first.fallback_reason else str(first.launch_count),
        f"{sum(summary.state_bytes for summary in summaries):,}",
        first.fallback_reason,
    )


def _format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
