"""The cases of torch's `optim_db`. Importing it freezes the `torch.backends` flags, so they run in a subprocess."""

import copy
import warnings

import pytest
import torch
from torch.testing._internal.common_optimizers import _get_optim_inputs_including_global_cliquey_kwargs, optim_db

import fusedopt
from tests.support import DEVICE, FULL_OPTIONS, OptimizerPair, make_params

OPTIMIZER_INFOS = [info for info in optim_db if info.optim_cls.__name__ in FULL_OPTIONS]
parametrize_optimizer_infos = pytest.mark.parametrize(
    "optimizer_info", OPTIMIZER_INFOS, ids=lambda info: info.optim_cls.__name__
)


@parametrize_optimizer_infos
def test_step_matches_torch_for_optim_db_inputs(optimizer_info, backend):
    cases = _get_optim_inputs_including_global_cliquey_kwargs(
        DEVICE, torch.float32, optimizer_info, skip=("differentiable",)
    )
    assert len(cases) > 5
    for case in cases:
        pair = OptimizerPair(optimizer_info.optim_cls.__name__, backend, options=copy.deepcopy(case.kwargs))
        pair.step(2)


@parametrize_optimizer_infos
def test_constructor_raises_torch_errors_for_optim_db_error_inputs(optimizer_info):
    cases = optimizer_info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
    assert cases
    for case in cases:
        error_input = case.optimizer_error_input
        params = make_params() if error_input.params is None else error_input.params
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            with pytest.raises(case.error_type, match=case.error_regex):
                getattr(fusedopt, optimizer_info.optim_cls.__name__)(params, **error_input.kwargs)
