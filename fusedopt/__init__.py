"""Drop-in `torch.optim` optimizers whose step is one fused pass over all tensors, on GPUs and CPUs."""

import sys
from typing import TYPE_CHECKING

from . import linalg
from .optimizer import Optimizer
from .optimizers.adagrad import Adagrad, RowWiseAdagrad
from .optimizers.adam import Adam, AdamW
from .optimizers.rmsprop import RMSprop, RMSpropTF
from .optimizers.sgd import SGD
from .options import Options
from .state import migrations
from .trust_region.line_search import StepRecord, StepStatus
from .trust_region.optimizer import ConjugateGradient

if TYPE_CHECKING:
    from .timing.comparison import compare
else:

    def __getattr__(name: str) -> object:
        """`compare` is imported on first use, since training does not need it."""
        if name != "compare":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .timing.comparison import compare

        return compare


migrations.register_pickled_module_paths(sys.modules[__name__])

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "ConjugateGradient",
    "Optimizer",
    "Options",
    "RMSprop",
    "RMSpropTF",
    "RowWiseAdagrad",
    "StepRecord",
    "StepStatus",
    "compare",
    "linalg",
]
