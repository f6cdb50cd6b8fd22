"""Executes the Python code blocks in the README and docs/, and the doctests in docstrings."""

import doctest
import importlib
import re

import pytest

from tests.support import ROOT

MARKDOWN_PATHS = [
    path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python\n" in path.read_text()
]


@pytest.mark.parametrize("markdown_path", MARKDOWN_PATHS, ids=lambda path: path.name)
def test_markdown_code_blocks_run_without_error(markdown_path, tmp_path, monkeypatch):
    """The code blocks of one file are concatenated into one script, which must contain an assertion."""
    monkeypatch.chdir(tmp_path)
    script = "\n".join(re.findall(r"```python\n(.*?)```", markdown_path.read_text(), flags=re.DOTALL))
    assert "assert " in script
    exec(compile(script, str(markdown_path), "exec"), {"__name__": "snippet"})


@pytest.mark.parametrize(
    "module_name",
    [
        "optimizer",
        *(f"optimizers.{name}" for name in ("sgd", "rmsprop", "adagrad", "adam")),
        *(f"trust_region.{name}" for name in ("optimizer", "solver", "hessian")),
    ],
)
def test_module_doctests_pass(module_name):
    failure_count, example_count = doctest.testmod(importlib.import_module(f"fusedopt.{module_name}"))
    assert example_count
    assert not failure_count
