"""Runs the tests of `optim_db_cases.py` in a subprocess."""

import pytest

from tests.support import BACKENDS, run_python


@pytest.mark.slow
def test_optim_db_cases_pass_in_subprocess():
    pytest.importorskip("expecttest")
    output = run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/optimizers/optim_db_cases.py")
    assert f"{4 * len(BACKENDS) + 4} passed" in output
