"""The interface of a backend."""

from __future__ import annotations

import abc

from fusedopt_kernels.ir import Program

from .table import LaunchInputs, TensorTable


class Launcher(abc.ABC):
    """Executes programs over one table.

    A backend may derive one tiling for all programs from `tiling_program`, which must move the most bytes.
    """

    def __init__(self, table: TensorTable, tiling_program: Program) -> None:
        self.table = table

    @abc.abstractmethod
    def launch(self, program: Program, inputs: LaunchInputs) -> None: ...

    def begin_capture(self) -> None:
        """Dedicate this launcher to the CUDA graph that is being captured."""
        raise RuntimeError(f"CUDA graph capture requires backend='triton', got a {type(self).__name__}")
