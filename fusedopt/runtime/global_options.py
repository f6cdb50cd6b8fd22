"""The options that have one value for the whole optimizer."""

from __future__ import annotations

import zlib
from typing import Any

from ..options import GLOBAL_DEFAULTS, validate_global_option
from ..param_groups import Group, Groups
from ..state.migrations import is_dcp_placeholder


class GlobalOptions:
    """The values of the global options of one optimizer.

    An option that has been set is mirrored in `defaults` and in every group, from which wrappers rebuild optimizers.
    The synchronization is bidirectional: assigning an option in all groups sets it here.
    """

    def __init__(self, defaults: Group) -> None:
        self.values, self._defaults = dict(GLOBAL_DEFAULTS), defaults
        self.hashed_seed = _hash_seed(self.values["seed"])
        self._mirrored: Group = {}
        self._unmirrored_keys = tuple(GLOBAL_DEFAULTS)
        for key in GLOBAL_DEFAULTS.keys() & defaults.keys():
            self.set_option(key, defaults[key], ())

    def set_option(self, key: str, value: Any, groups: Groups) -> None:
        value = validate_global_option(key, value, self._defaults)
        for mapping in (self.values, self._mirrored, self._defaults, *groups):
            mapping[key] = value
        self.hashed_seed = _hash_seed(self.values["seed"])
        self._unmirrored_keys = tuple(GLOBAL_DEFAULTS.keys() - self._mirrored.keys())

    def is_in_sync(self, groups: Groups) -> bool:
        """Return whether every group has exactly the mirrored options, with the same values."""
        mirrored_items, unmirrored_keys = self._mirrored.items(), self._unmirrored_keys
        for group in groups:  # noqa: SIM110 (this runs at every step, and a generator is slower)
            if not (mirrored_items <= group.items() and group.keys().isdisjoint(unmirrored_keys)):
                return False
        return True

    def sync_from_groups(self, groups: Groups, *, allow_change: bool = True) -> None:
        """Adopt the values in `groups`, which must agree. A group that lacks an option keeps the current value."""
        if self.is_in_sync(groups):
            return
        for key, current in self.values.items():
            values = [current if is_dcp_placeholder(value := group.get(key, current)) else value for group in groups]
            values = [validate_global_option(key, value, self._defaults) for value in values]
            if any(value != (values[0] if allow_change else current) for value in values):
                raise ValueError(
                    f"{key} applies to the whole optimizer, so it cannot be set for one group: pass it to the "
                    f"constructor, assign opt.{key}, or give all groups the same value. "
                    f"It is {current!r}, and the groups have {values}."
                )
            if key in self._mirrored or any(key in group for group in groups):
                self.set_option(key, values[0], groups)


def _hash_seed(seed: int) -> int:
    """Map an integer of any size to 31 bits, which a kernel can convert from fp64 to int32."""
    return zlib.crc32(b"%d" % seed) >> 1
