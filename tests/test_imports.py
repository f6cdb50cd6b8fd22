"""The import contracts in `pyproject.toml`."""

import pytest

from tests.support import run_python


def test_imports_point_down_without_cycles():
    pytest.importorskip("importlinter")
    program = "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports(no_cache=True))"
    assert "3 kept, 0 broken" in run_python("-c", program)
