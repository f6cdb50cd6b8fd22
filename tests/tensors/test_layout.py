"""Steps match torch for every layout, dtype and tensor subclass, and use a fused kernel where one applies."""

import pytest
import torch

import fusedopt
from fusedopt.backends import eager
from fusedopt.backends.table import DeviceTable, TensorTable
from tests.support import (
    BACKENDS,
    DEVICE,
    FULL_OPTIONS,
    OptimizerPair,
    assert_close,
    assert_equal,
    clone_params,
    compile_as_operator,
    make_params,
    parametrize_optimizers,
    randn,
    set_random_grads,
)


def copy_to_storage_offset(tensor, offset):
    """Copy `tensor` to element `offset` of a buffer that has 16 extra NaN elements. Return the view and the buffer."""
    buffer = torch.full((tensor.numel() + 16,), torch.nan, dtype=tensor.dtype, device=DEVICE)
    return buffer[offset : offset + tensor.numel()].view_as(tensor).copy_(tensor.detach()), buffer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("param_offset", "grad_offset"), [(1, 0), (0, 1), (3, 2), (8, 8)])
@pytest.mark.sanitizer
@pytest.mark.rehearsal
def test_step_is_bitwise_independent_of_alignment_and_writes_in_bounds(dtype, param_offset, grad_offset, backend):
    aligned_params = make_params([(2048,), (1027,), (24,)], dtype)
    views, buffers = zip(*(copy_to_storage_offset(p, param_offset) for p in aligned_params), strict=True)
    offset_params = [torch.nn.Parameter(view) for view in views]
    optimizers = [
        fusedopt.RMSprop(params, backend=backend, **FULL_OPTIONS["RMSprop"])
        for params in (aligned_params, offset_params)
    ]
    for _ in range(2):
        set_random_grads(aligned_params)
        for source, target in zip(aligned_params, offset_params, strict=True):
            target.grad = copy_to_storage_offset(source.grad, grad_offset)[0]
        for opt in optimizers:
            opt.step()
    assert_equal(offset_params, aligned_params)
    assert [int(buffer.isnan().sum()) for buffer in buffers] == [16] * 3


@parametrize_optimizers
@pytest.mark.sanitizer
def test_permuted_dense_layouts_are_fused(name, backend):
    tensors = [
        randn((2, 3, 4, 5)).to(memory_format=torch.channels_last),
        randn((70, 90)).t(),
        randn((2, 3, 4)).permute(1, 2, 0),
        randn((6, 4, 1, 1)).to(memory_format=torch.channels_last),
    ]
    pair = OptimizerPair(name, backend, [torch.nn.Parameter(tensor) for tensor in tensors])
    for _ in range(2):
        set_random_grads(pair.params, pair.reference_params)
        grad = pair.params[3].grad
        pair.params[3].grad = grad.as_strided(grad.shape, (4, 1, 77, 99))  # a dimension of size 1 may have any stride
        pair.step_with_current_grads()


@parametrize_optimizers
@pytest.mark.parametrize(
    ("param_dtype", "grad_dtype"), [(torch.float32, torch.bfloat16), (torch.float64, torch.float32)], ids=str
)
def test_grad_with_different_dtype_than_param_is_fused(name, param_dtype, grad_dtype, backend):
    pair = OptimizerPair(name, backend, make_params(dtype=param_dtype))
    for _ in range(2):
        for param, reference in zip(pair.params, pair.reference_params, strict=True):
            param.grad_dtype = grad_dtype
            param.grad = randn(param.shape, grad_dtype)
            reference.grad = param.grad.to(param_dtype)
        pair.step_with_current_grads()


@parametrize_optimizers
@pytest.mark.parametrize("slice_size", [7, 1 << 16])
def test_mismatched_strides_and_non_dense_views_fall_back_and_match_torch(name, slice_size, auto_backend, monkeypatch):
    monkeypatch.setattr(eager, "get_slice_size", lambda device: slice_size)

    def make_strided_params():
        torch.manual_seed(2)
        channels_last = randn((2, 3, 4, 5)).to(memory_format=torch.channels_last)
        tensors = channels_last, randn((6, 20))[:, ::2], randn((4, 5)), randn((30,))
        return [torch.nn.Parameter(tensor) for tensor in tensors]

    pair = OptimizerPair(name, auto_backend, make_strided_params(), reference_params=make_strided_params())
    for _ in range(3):
        set_random_grads(pair.params, pair.reference_params)
        for _, params in pair.get_optimizers_and_params():
            params[0].grad = params[0].grad.contiguous()
            params[2].grad = params[2].grad[0].expand(4, 5)
        pair.step_with_current_grads()
    assert "strides differ" in pair.fused_optimizer.explain()
    assert "gaps" in pair.fused_optimizer.explain()


@parametrize_optimizers
def test_lazily_conjugated_and_negated_grads_match_torch(name, auto_backend):
    pair = OptimizerPair(name, auto_backend, make_params([(9,), (9,)], torch.complex64) + make_params([(9,)]))
    pair.step(3)
    set_random_grads(pair.params, pair.reference_params)
    for _, params in pair.get_optimizers_and_params():
        params[0].grad = params[0].grad.conj()
        params[2].grad = params[2].grad._neg_view()
    # torch's Adam rejects a gradient whose conjugate bit is set.
    pair.reference_params[0].grad = pair.reference_params[0].grad.resolve_conj()
    pair.step_with_current_grads()


@parametrize_optimizers
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_duplicate_and_overlapping_params_fall_back_and_match_torch(name, auto_backend):
    def make_overlapping_params():
        torch.manual_seed(2)
        buffer = randn((30,))
        tensors = buffer[:20], buffer[10:], buffer[12:14], randn((5,)), randn((5,))
        return [torch.nn.Parameter(tensor) for tensor in tensors]

    pair = OptimizerPair(
        name,
        auto_backend,
        make_overlapping_params(),
        reference_params=make_overlapping_params(),
        groups=lambda params: [*params, params[3]],
        options={**FULL_OPTIONS[name], **({"dampening": 0, "momentum": 0} if name == "SGD" else {})},
    )
    pair.step(3)
    assert "shares memory" in pair.fused_optimizer.explain()


def test_params_that_share_one_grad_tensor_match_torch(backend):
    pair = OptimizerPair("RMSprop", backend, make_params([(9,), (9,)]))
    for _ in range(4):
        grad = randn((9,))
        for param in pair.params + pair.reference_params:
            param.grad = grad
        pair.step_with_current_grads()


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5}), ("Adagrad", {"lr_decay": 0.1, "maximize": True})],
    ids=str,
)
def test_sparse_grads_match_torch_and_fall_back_only_with_momentum(name, options, auto_backend):
    pair = OptimizerPair(name, auto_backend, make_params([(10, 4), (6,)]), options={"lr": 0.1, **options})
    for _ in range(4):
        set_random_grads(pair.params, pair.reference_params)
        row_indices, grad_output = torch.randint(10, (6,), device=DEVICE), randn((6, 4))
        for _, params in pair.get_optimizers_and_params():
            params[0].grad = None
            (torch.nn.functional.embedding(row_indices, params[0], sparse=True) * grad_output).sum().backward()
        pair.step_with_current_grads()
    assert ("sparse gradient" in pair.fused_optimizer.explain()) == ("momentum" in options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RMSprop", {}),
        ("AdamW", {}),
        ("Adagrad", {"weight_decay": 0.1}),
        ("SGD", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ],
    ids=str,
)
def test_unsupported_sparse_grad_raises_before_any_update(name, options):
    params = make_params([(4,), (4,)])
    opt, initial_params = getattr(fusedopt, name)(params, **options), clone_params(params)
    set_random_grads(params)
    params[1].grad = params[1].grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse gradients: parameter 1 of group 0"):
        opt.step()
    assert_equal(params, initial_params)


@parametrize_optimizers
def test_tensor_subclass_falls_back_and_matches_torch(name, auto_backend):
    from torch.testing._internal.two_tensor import TwoTensor

    pair = OptimizerPair(name, auto_backend, make_params([(6,)] * 3))
    subclass_param = torch.nn.Parameter(TwoTensor(*(p.detach().clone() for p in pair.params[:2])))
    pair.fused_optimizer.add_param_group({"params": [subclass_param]})
    for _ in range(3):
        set_random_grads(pair.params, pair.reference_params)
        subclass_param.grad = TwoTensor(pair.params[0].grad, pair.params[1].grad)
        pair.step_with_current_grads()
    assert_close([subclass_param.a, subclass_param.b], pair.reference_params[:2])
    assert "TwoTensor" in pair.fused_optimizer.explain()


class TaggedParameter(torch.nn.Parameter):
    pass


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_subclass_without_dispatch_override_is_fused(dtype, is_compiled, backend):
    """In bf16 each update is below half of the spacing, so only stochastic rounding moves the weights."""
    param = TaggedParameter(torch.ones(4096, dtype=dtype, device=DEVICE))
    param.grad = torch.ones_like(param)
    opt = fusedopt.SGD([param], lr=1e-3, backend=backend)
    torch.compiler.reset()
    run_step = compile_as_operator(opt.step, fullgraph=True, backend="aot_eager") if is_compiled else opt.step
    for _ in range(3):
        run_step()
    assert param.float().mean().item() == pytest.approx(0.997, abs=2e-4)
    assert type(param) is TaggedParameter


@pytest.mark.parametrize(("name", "lr"), [("SGD", 0.1), ("Adam", 0.01)])
def test_torchao_int8_weight_trains_as_with_torch(name, lr):
    quantized_training = pytest.importorskip("torchao.prototype.quantized_training")

    def train_weight(library):
        torch.manual_seed(0)
        weight = torch.nn.Parameter(quantized_training.Int8QuantizedTrainingLinearWeight.from_float(randn((8, 16)) / 4))
        x, opt = randn((64, 16)), getattr(library, name)([weight], lr=lr, foreach=False)
        for _ in range(20):
            opt.zero_grad()
            (loss := (torch.nn.functional.linear(x, weight) - x[:, :8]).square().mean()).backward()
            opt.step()
        return loss.item()

    assert train_weight(fusedopt) == pytest.approx(train_weight(torch.optim), rel=0.03)


@parametrize_optimizers
def test_differentiable_step_and_its_gradient_match_torch(name):
    def differentiate_step(library, **options):
        torch.manual_seed(3)
        initial_param = randn((5,), torch.float64).requires_grad_()
        lr = torch.tensor(0.1, dtype=torch.float64, device=DEVICE)
        p = initial_param.clone()
        opt = getattr(library, name)([p], **{**FULL_OPTIONS[name], "lr": lr}, differentiable=True, **options)
        if name == "SGD":  # torch detaches the gradient when it initializes `momentum_buffer`
            opt.state[p]["momentum_buffer"] = initial_param.cos()
        if name == "AdamW":  # with its default fp32 `step`, torch would compute the bias correction in fp32
            opt.state[p] = {key: torch.zeros_like(initial_param) for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")}
            opt.state[p]["step"] = torch.zeros_like(lr)
        p.grad = initial_param.sin()
        opt.step()
        return p, *torch.autograd.grad(p.square().sum(), initial_param)

    assert_close(differentiate_step(fusedopt), differentiate_step(torch.optim, foreach=False))


@parametrize_optimizers
def test_differentiable_steps_pass_gradcheck_for_param_and_lr(name):
    def run_steps(initial_param, lr):
        p = initial_param.clone()
        opt = getattr(fusedopt, name)([p], **{**FULL_OPTIONS[name], "lr": lr}, differentiable=True)
        for k in range(3):
            p.grad = (initial_param * (k + 1)).sin()
            opt.step()
        return p

    lr = torch.tensor(0.1, dtype=torch.float64, device=DEVICE, requires_grad=True)
    assert torch.autograd.gradcheck(run_steps, (randn((3,), torch.float64).requires_grad_(), lr))


@parametrize_optimizers
def test_step_accepts_empty_frozen_and_integer_params_and_empty_groups(name, backend):
    frozen_params = [
        torch.nn.Parameter(tensor, requires_grad=False) for tensor in (randn((3,)), torch.arange(3.0, device=DEVICE))
    ]
    integer_param = torch.nn.Parameter(torch.arange(3, device=DEVICE), requires_grad=False)
    params = make_params([(0,), (3, 0), (5,), (0,)]) + frozen_params + make_params([(0,)], torch.float64)
    pair = OptimizerPair(
        name, backend, params, groups=lambda params: [{"params": []}, {"params": [*params, integer_param]}]
    )
    pair.step(3)
    assert not any(p in pair.fused_optimizer.state for p in (*frozen_params, integer_param))


@parametrize_optimizers
def test_params_with_mixed_dtypes_and_devices_match_torch(name, auto_backend):
    params = make_params([(9,)]) + make_params([(9,)], torch.float64) + [torch.nn.Parameter(torch.randn(9))]
    params += [torch.nn.Parameter(torch.randn(9, device=f"cuda:{i}")) for i in range(torch.cuda.device_count())]
    pair = OptimizerPair(name, auto_backend, params)
    meta_param = torch.nn.Parameter(torch.empty(3, device="meta"))
    pair.fused_optimizer.add_param_group({"params": [meta_param]})
    meta_param.grad = torch.empty_like(meta_param)
    pair.step(3)


@parametrize_optimizers
def test_eager_backend_matches_torch_for_sizes_below_and_above_slice_size(name, monkeypatch):
    monkeypatch.setattr(eager, "get_slice_size", lambda device: 10_000)
    shapes = [(numel,) for numel in torch.randint(1, 900, (40,)).tolist()] + [(5000,), (130, 200), (16, 16), (3, 3)]
    pair = OptimizerPair(name, "torch", make_params(shapes))
    for skip in [(), (1, 5, 6), (), (), ()]:
        pair.step(skip=skip)


@pytest.mark.parametrize("kernel", [name for name in BACKENDS if name != "torch"])
@pytest.mark.huge
def test_kernel_addresses_elements_whose_offset_exceeds_int32(kernel, launches, cpu_calls, monkeypatch):
    """Only the tiles from element 2**31 on are launched, so on a CPU the preceding pages use no physical memory."""
    numel = 2**31 + 4096 + 5
    p, grad = (torch.empty(numel, dtype=torch.bfloat16, device=DEVICE) for _ in range(2))
    p[-9000:], grad[-9000:] = 3.0, 4.0
    p.grad = grad

    def upload_last_tiles(self, tile_size, original_upload=TensorTable.upload):
        tile_to_tensor, descriptors = original_upload(self, tile_size)
        skipped_tile_count = 2**31 // tile_size
        descriptors[0] -= skipped_tile_count  # the tensor's `FIRST_TILE` field
        return DeviceTable(tile_to_tensor[skipped_tile_count:].clone(), descriptors)

    monkeypatch.setattr(TensorTable, "upload", upload_last_tiles)
    fusedopt.SGD([p], lr=0.5, backend=kernel).step()
    assert p[2**31 - 2 :].tolist() == [3.0] * 2 + [1.0] * (4096 + 5)
    assert len(launches + cpu_calls) == 1
