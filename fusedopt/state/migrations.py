"""Everything that exists only so that data saved by a released version still loads.

Format 1 has SGD, RMSprop, Adagrad and ConjugateGradient. Format 2 adds Adam, 8-bit state and row-wise state. Format 3
adds a dict as `state_dtype`. It widens some entries, which the ordinary conversion between state formats handles.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from ..options import GLOBAL_DEFAULTS

_FORMAT_1_MODULES = ("sgd", "rmsprop", "adagrad", "line_search")


def register_pickled_module_paths(package: ModuleType) -> None:
    """Register `package` under the module paths that format 1 pickles name, such as `fusedopt.sgd`.

    `package` exports every class that those pickles refer to.
    """
    sys.modules.update({f"{package.__name__}.{name}": package for name in _FORMAT_1_MODULES})


def migrate_pickled_options(pickled: dict[str, Any]) -> None:
    """Move the global options that are set into `defaults`. Format 1 pickles have them as attributes."""
    options = {key: pickled.pop(key) for key in GLOBAL_DEFAULTS if key in pickled}
    pickled["defaults"].update({key: value for key, value in options.items() if value != GLOBAL_DEFAULTS[key]})


def make_dcp_placeholder(bool_value: bool = False) -> dict[str, Any]:
    """Return the saved value of a group key that older checkpoints lack. `bool()` of it equals `bool_value`.

    `torch.distributed.checkpoint` needs a saved key for each key of the live group, and rejects a checkpoint that
    lacks any leaf value. A dict without leaves satisfies both, because it is neither written nor looked up.
    """
    return {"true": {}} if bool_value else {}


def is_dcp_placeholder(value: object) -> bool:
    return isinstance(value, dict)
