"""Runs each test module in `tests/integrations/ranks` on every rank of a process group."""

import pytest

from tests.support import ROOT, run_python


@pytest.mark.parametrize(
    ("world_size", "module_name"),
    [
        pytest.param(4, "sharded", marks=[pytest.mark.offline, pytest.mark.latest_only]),
        pytest.param(4, "checkpoints", marks=[pytest.mark.offline, pytest.mark.latest_only]),
        pytest.param(3, "replicated", marks=[pytest.mark.offline, pytest.mark.latest_only]),
        pytest.param(4, "backward", marks=[pytest.mark.offline, pytest.mark.latest_only]),
        *(
            pytest.param(1, module_name, marks=pytest.mark.gpu)
            for module_name in ("sharded", "checkpoints", "replicated", "backward")
        ),
    ],
)
def test_distributed_module_passes_on_all_ranks(world_size, module_name):
    module_path = ROOT / "tests" / "integrations" / "ranks" / f"{module_name}.py"
    output = run_python("-m", "tests.integrations.ranks", world_size, module_path)
    assert output.count(" passed") == world_size
