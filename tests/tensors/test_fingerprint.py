"""The native and Python implementations of tensor fingerprints."""

import pytest
import torch

from fusedopt.tensors import fingerprint
from tests.support import DEVICE, OptimizerPair, make_params


def make_tensors_with_distinct_metadata():
    base = torch.zeros(4, 4, device=DEVICE)
    truncated = base.clone()
    truncated.untyped_storage().resize_(60)
    aliases = [base, torch.nn.Parameter(base), base.t(), base.view(2, 8), base.view(4, 4, 1), base._neg_view()]
    return [*aliases, truncated, base.int(), base.cfloat(), base.cfloat().conj(), base.to("meta")]


@pytest.mark.parametrize(
    "compute_fingerprints", [fingerprint.compute_fingerprints_native, fingerprint.compute_fingerprints_python]
)
def test_layout_hash_depends_on_all_metadata_except_address(compute_fingerprints):
    assert fingerprint._compile_native_loops() is not None
    tensors = make_tensors_with_distinct_metadata()
    fingerprints = compute_fingerprints([*tensors, tensors[0].clone(), tensors[0].to_sparse(), None])
    hashes = memoryview(fingerprints.layout_hashes).cast("q").tolist()
    assert len(set(hashes[: len(tensors)])) == len(tensors)
    assert [value == hashes[0] for value in hashes[len(tensors) :]] == [True, False, False]
    view = tensors[0][1:]
    _, address, storage_address, extent, _ = (memoryview(field).cast("q")[0] for field in compute_fingerprints([view]))
    assert (address, storage_address, extent) == (view.data_ptr(), tensors[0].data_ptr(), view.nbytes)


def test_step_detects_stride_change_without_native_loop(backend, monkeypatch):
    monkeypatch.setattr(fingerprint, "_compile_native_loops", lambda: None)
    pair = OptimizerPair("RMSprop", backend, make_params([(4, 4)]))
    pair.step(2)
    for _, params in pair.get_optimizers_and_params():
        params[0].data = params[0].data.t()
    pair.step(2)
