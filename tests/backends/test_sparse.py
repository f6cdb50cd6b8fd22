"""Sparse gradients in the fused kernels, and row-wise rules."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fusedopt
from fusedopt.backends import sparse as sparse_backend
from tests.support import (
    DEVICE,
    OptimizerPair,
    assert_close,
    assert_equal,
    clone_params,
    make_params,
    randn,
    set_random_grads,
    take_snapshot,
)
from tests.support.rules import make_rule_optimizer

SPARSE_OPTIONS = {"SGD": {"lr": 0.1}, "Adagrad": {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.1}}
parametrize_sparse_optimizers = pytest.mark.parametrize("name", SPARSE_OPTIONS)


def make_sparse_grad(param, row_indices, values=None):
    row_indices = torch.as_tensor(row_indices, dtype=torch.int64, device=DEVICE)
    values = randn((len(row_indices), *param.shape[1:]), param.dtype) if values is None else values
    return torch.sparse_coo_tensor(row_indices[None], values, param.shape, check_invariants=False)


def set_random_sparse_grads(*param_lists, nnz=12):
    """Give every list the same new COO gradients, each with `nnz` random row indices."""
    for params in zip(*param_lists, strict=True):
        grad = make_sparse_grad(params[0], torch.randint(len(params[0]), (nnz,)))
        for param in params:
            param.grad = grad.to(param.dtype, copy=True)


def convert_to_dense_fp64(grad):
    return grad.cpu().double().to_dense()


class AdagradOracle:
    """Element-wise or row-wise Adagrad, computed in fp64 on dense copies of the gradients."""

    def __init__(self, params, rowwise, lr, eps=1e-10, initial_accumulator_value=0.0, **options):
        self.params, self.weights = params, [p.detach().cpu().double().clone() for p in params]
        self.sums = [initial_accumulator_value] * len(params)
        self.rowwise, self.lr, self.eps, self.options = rowwise, lr, eps, options

    def step(self):
        grads = [
            convert_to_dense_fp64(p.grad) + self.options.get("weight_decay", 0) * weight
            for p, weight in zip(self.params, self.weights, strict=True)
        ]
        self.grad_norm = torch.cat([grad.flatten() for grad in grads]).norm()
        grad_multiplier = min(1, self.options.get("max_grad_norm", torch.inf) / (self.grad_norm + 1e-6))
        for i, grad in enumerate(grad_multiplier * grad for grad in grads):
            squares = grad * grad
            if self.rowwise and grad.dim() > 1:
                squares = squares.mean(tuple(range(1, grad.dim())), keepdim=True)
            previous_sum, self.sums[i] = self.sums[i] + 0 * squares, self.sums[i] + squares
            accumulator = previous_sum if self.options.get("delayed") else self.sums[i]
            if self.options.get("eps_in_sqrt"):
                denominator = (accumulator + self.eps).sqrt()
            else:
                denominator = accumulator.sqrt() + self.eps
            if self.options.get("delayed"):
                denominator = denominator.where(accumulator > 0, 1)
            self.weights[i] -= self.lr * grad / denominator


class AdagradPair:
    """A fusedopt Adagrad and an `AdagradOracle` with the same options."""

    def __init__(self, params, backend, *, rowwise, **options):
        optimizer_class = fusedopt.RowWiseAdagrad if rowwise else fusedopt.Adagrad
        self.params = params
        self.fused_optimizer = optimizer_class(params, 0.1, backend=backend, **options)
        self.oracle = AdagradOracle(params, rowwise, 0.1, **options)

    def step_and_compare(self):
        self.oracle.step()
        self.fused_optimizer.step()
        assert_close(self.params, self.oracle.weights)
        assert_close([self.fused_optimizer.state[p]["sum"] for p in self.params], self.oracle.sums)


@parametrize_sparse_optimizers
@pytest.mark.parametrize("shape", [(9,), (9, 1), (9, 7), (9, 16), (9, 2, 50), (5, 1100)], ids=str)
@pytest.mark.sanitizer
def test_sparse_step_matches_torch_for_any_column_count(name, shape, backend):
    pair = OptimizerPair(name, backend, make_params([shape, (30, *shape[1:])]), options=SPARSE_OPTIONS[name])
    for _ in range(2):
        set_random_sparse_grads(pair.params, pair.reference_params)
        pair.step_with_current_grads()


@parametrize_sparse_optimizers
def test_model_with_sparse_embeddings_and_dense_layer_matches_torch(name, backend):
    layers = nn.Embedding(20, 8, padding_idx=0, sparse=True), nn.EmbeddingBag(9, 8, sparse=True), nn.Linear(8, 1)
    model = nn.ModuleList(layers).to(DEVICE)
    reference_model = copy.deepcopy(model)
    params, reference_params = list(model.parameters()), list(reference_model.parameters())
    pair = OptimizerPair(name, backend, params, reference_params=reference_params, options=SPARSE_OPTIONS[name])
    for _ in range(3):
        row_indices = torch.randint(9, (6, 4), device=DEVICE)
        for embedding, embedding_bag, linear in (model, reference_model):
            # The backward of `sum` gives `embedding` a gradient whose values are an expanded tensor.
            (linear(embedding_bag(row_indices)).square().sum() + embedding(row_indices).sum()).backward()
        pair.step_with_current_grads()
        model.zero_grad()
        reference_model.zero_grad()
    assert not model[0].weight[0].any()


def test_tables_with_equal_column_count_share_one_launch(launches, kernel_names):
    def make_groups(params):
        return [{"params": [p], "lr": 0.1 * (1 + i)} for i, p in enumerate(params)]

    tables = make_params([(5 + k, 8) for k in range(6)])
    pair = OptimizerPair("Adagrad", "triton", tables, options=SPARSE_OPTIONS["Adagrad"], groups=make_groups)
    set_random_sparse_grads(pair.params, pair.reference_params)
    pair.step_with_current_grads()
    assert kernel_names == ["fusedopt_make_keys", "fusedopt_adagrad_float32_prologue", "fusedopt_adagrad_float32"]


@parametrize_sparse_optimizers
def test_step_matches_torch_when_grads_alternate_between_sparse_empty_dense_and_none(name, backend):
    pair = OptimizerPair(name, backend, make_params([(10, 4), (6, 4)]), options=SPARSE_OPTIONS[name])
    for grad_kinds in [
        ("sparse", "empty"),
        ("empty", "empty"),
        ("dense", "sparse"),
        ("none", "sparse"),
        ("sparse", "dense"),
        ("zeroed", "sparse"),
        ("sparse", "sparse"),
    ]:
        for kind, *params in zip(grad_kinds, pair.params, pair.reference_params, strict=True):
            row_indices = [] if kind == "empty" else [1, 5, 1]
            grad = randn(params[0].shape) if kind == "dense" else make_sparse_grad(params[0], row_indices)
            for param in params:
                param.grad = None if kind == "none" else grad.clone().zero_() if kind == "zeroed" else grad.clone()
        pair.step_with_current_grads()


@pytest.mark.sanitizer
def test_long_segment_sums_are_bitwise_independent_of_other_tables(backend):
    isolated_table, other_table, batched_table = make_params([(50, 4), (7, 4), (50, 4)])
    batched_table.data.copy_(isolated_table)
    row_indices = torch.cat(
        [torch.full((4400,), 0), torch.full((530,), 49), torch.full((40,), 3), torch.randint(50, (99,))]
    )
    nnz = len(row_indices)
    grad = make_sparse_grad(batched_table, row_indices[torch.randperm(nnz)], randn((nnz, 4)) / 100 + 0.001)
    isolated_table.grad = batched_table.grad = grad
    other_table.grad = make_sparse_grad(other_table, [2] * 21)
    for params in ([isolated_table], [other_table, batched_table]):
        AdagradPair(params, backend, rowwise=False, initial_accumulator_value=1.0).step_and_compare()
    assert_equal(batched_table, isolated_table)


@pytest.mark.parametrize("rowwise", [False, True])
@pytest.mark.parametrize(
    "options", [{"eps_in_sqrt": True, "eps": 0.1}, {"eps_in_sqrt": True, "delayed": True, "eps": 0.1}], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sparse_adagrad_variants_match_fp64(rowwise, options, dtype, backend):
    params = make_params([(10, 6), (8, 20)], dtype)
    pair = AdagradPair(params, backend, rowwise=rowwise, **options)
    for _ in range(3):
        set_random_sparse_grads(params, nnz=5)
        pair.step_and_compare()


@pytest.mark.parametrize("rowwise", [False, True])
def test_clipping_uses_norm_of_coalesced_grads_and_skips_nonfinite_step(rowwise, backend):
    params = make_params([(4, 6), (5, 6), (3, 1030), (7, 3)])
    pair = AdagradPair(params, backend, rowwise=rowwise, max_grad_norm=2.0, initial_accumulator_value=0.1)
    opt = pair.fused_optimizer
    for nnz in (40, 0):
        set_random_sparse_grads(params[:3], nnz=nnz)
        set_random_grads(params[3:])
        pair.step_and_compare()
        assert_close([opt.grad_norm], [pair.oracle.grad_norm])
    snapshot = take_snapshot(opt)
    params[0].grad = make_sparse_grad(params[0], [1], torch.full((1, 6), torch.inf, device=DEVICE))
    opt.step()
    assert_equal(take_snapshot(opt), snapshot)


def test_sparse_sgd_with_momentum_and_clipping_falls_back_and_matches_torch(auto_backend):
    pair = OptimizerPair(
        "SGD", auto_backend, make_params([(10, 4), (3,)]), options={"lr": 0.1, "momentum": 0.9}, max_grad_norm=1.0
    )
    for _ in range(3):
        set_random_grads(pair.params, pair.reference_params)
        set_random_sparse_grads(pair.params[:1], nnz=3)
        pair.reference_params[0].grad = pair.params[0].grad.to_dense()
        nn.utils.clip_grad_norm_(pair.reference_params, 1.0)
        pair.step_with_current_grads()
    assert "a rule that may change the other rows" in pair.fused_optimizer.explain()


@pytest.mark.parametrize("fused", [False, True])
def test_sparse_step_with_grad_scaler_matches_torch(fused, backend):
    embedding = nn.Embedding(6, 4, sparse=True, device=DEVICE)
    reference_embedding = copy.deepcopy(embedding)
    options = {"lr": 0.1, "initial_accumulator_value": 1.0}
    fused_optimizer = fusedopt.Adagrad(embedding.parameters(), **options, fused=fused, backend=backend)
    reference_optimizer = torch.optim.Adagrad(reference_embedding.parameters(), **options)
    scaler = torch.GradScaler(DEVICE.type)
    row_indices = torch.tensor([1, 4, 1], device=DEVICE)
    for loss_factor in (1.0, torch.inf, 2.0):
        fused_optimizer.zero_grad()
        reference_optimizer.zero_grad()
        scaler.scale(embedding(row_indices).square().sum() * loss_factor).backward()
        scaler.step(fused_optimizer)
        scaler.update()
        if loss_factor < torch.inf:
            (reference_embedding(row_indices).square().sum() * loss_factor).backward()
            reference_optimizer.step()
        assert_close([embedding.weight], [reference_embedding.weight])


@pytest.mark.parametrize("column_count", [10, 64])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {}),
        (torch.bfloat16, {"rounding": "nearest"}),
        (torch.bfloat16, {"rounding": "master"}),
        (torch.float16, {}),
        (torch.float32, {"state_dtype": "int8"}),
    ],
    ids=str,
)
def test_low_precision_sparse_step_matches_dense_step(dtype, options, column_count, auto_backend):
    """Other tests compare the dense step with fp64. Parameter 1 uses a kernel even if parameter 0 falls back."""
    sparse_params = make_params([(12, column_count), (3,)], dtype)
    dense_params = clone_params(sparse_params)
    optimizers = [
        fusedopt.Adagrad(params, 0.1, backend=auto_backend, **options) for params in (sparse_params, dense_params)
    ]
    for _ in range(2):
        set_random_grads(sparse_params, dense_params)
        values = torch.randint(1, 9, (4, column_count), device=DEVICE).to(dtype)
        sparse_params[0].grad = make_sparse_grad(sparse_params[0], [7, 2, 7, 11], values)
        dense_params[0].grad = convert_to_dense_fp64(sparse_params[0].grad).to(dense_params[0])
        for opt in optimizers:
            opt.step()
    torch.testing.assert_close(*map(take_snapshot, optimizers), rtol=0, atol=1e-7)


@pytest.mark.parametrize("rounding", ["stochastic", "nearest", "master"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_rowwise_adagrad_in_bf16_matches_fp64_and_has_fp32_state(rounding, is_sparse, backend):
    params = make_params([(40, 24)], torch.bfloat16)
    opt = fusedopt.RowWiseAdagrad(params, 0.5, rounding=rounding, backend=backend)
    oracle = AdagradOracle(params, rowwise=True, lr=0.5)
    if is_sparse:
        set_random_sparse_grads(params, nnz=60)
    else:
        set_random_grads(params)
    oracle.step()
    opt.step()
    rtol = 1e-5 if rounding == "master" else 2**-7
    torch.testing.assert_close(opt.master_weight(params[0]).cpu().double(), oracle.weights[0], rtol=rtol, atol=1e-6)
    assert opt.state[params[0]]["sum"].dtype is torch.float32


def test_sparse_step_leaves_unindexed_rows_bitwise_unchanged(backend):
    (table,) = make_params([(6, 5)])
    table.data[2], table.data[4] = torch.nan, -0.0
    opt = fusedopt.Adagrad([table], eps=0, backend=backend)  # with eps=0, updating an unindexed row computes 0 / 0
    table.grad, initial_table = make_sparse_grad(table, [5, 0, 5]), table.detach().clone()
    opt.step()
    assert torch.equal(table[1:5].view(torch.int32), initial_table[1:5].view(torch.int32))


@pytest.mark.parametrize("table_count", [511, 513])
def test_sparse_step_is_correct_below_and_above_int32_key_limit(table_count, backend):
    """The last table's row index needs 22 bits of a key, which leaves 9 bits of an int32 for the tensor index."""
    params = [torch.zeros(row_count, 1, device=DEVICE) for row_count in [3] * (table_count - 1) + [(1 << 22) - 1]]
    for i, param in enumerate(params):
        param.grad = make_sparse_grad(param, [len(param) - 1, 0, len(param) - 1] if i % 255 in (0, 2) else [])
    fusedopt.SGD(params, 1.0, backend=backend).step()
    assert_close(params, [-param.grad.to_dense() for param in params])
    assert params[-1][-1] != 0


@pytest.mark.parametrize("row_index", [-1, -7, 6, 2**40 + 1, 2**62])
@pytest.mark.parametrize("kernel", ["triton", "cpu"])
@pytest.mark.sanitizer
def test_out_of_range_index_raises_on_cpu_and_is_ignored_by_triton_kernel(row_index, kernel, monkeypatch, launches):
    """Checking indices on a GPU would synchronize. Under the interpreter, the check is patched out to simulate that."""
    if kernel == "cpu" and DEVICE.type != "cpu":
        pytest.skip("needs CPU tensors")
    buffer = torch.zeros(30, 4, device=DEVICE)
    params = [buffer[8:14], buffer[16:22]]
    for param, row_indices in zip(params, ([1, row_index], [3]), strict=True):
        param.grad = make_sparse_grad(param, row_indices, torch.ones(len(row_indices), 4, device=DEVICE))
    opt = fusedopt.SGD(params, 1.0, backend=kernel)
    if DEVICE.type == "cpu":
        with pytest.raises(IndexError, match="parameter 0 of group 0 has an index out of range"):
            opt.step()
        assert not buffer.any()
        if kernel == "cpu":
            return
        monkeypatch.setattr(sparse_backend, "check_sparse_grads", lambda grads: None)
    opt.step()
    assert buffer[:, 0].nonzero().flatten().tolist() == [9, 19]
    assert launches


@pytest.mark.parametrize("row_index", [-1, 6, 10**11])
@pytest.mark.parametrize("options", [{"momentum": 0.9}, {"backend": "torch"}], ids=str)
def test_eager_backend_rejects_out_of_range_index_before_any_update(row_index, options):
    params = [torch.zeros(6, 4), torch.zeros(6, 4)]
    for param, index in zip(params, (0, row_index), strict=True):
        param.grad = torch.sparse_coo_tensor([[index]], torch.ones(1, 4), (6, 4), check_invariants=False)
    with pytest.raises(IndexError, match="parameter 1 of group 0"):
        fusedopt.SGD(params, **options).step()
    assert not any(map(torch.any, params))


def test_sparse_step_accepts_values_aliasing_param_and_rejects_freed_values(backend):
    table = torch.arange(4.0, device=DEVICE).view(4, 1)
    table.grad = make_sparse_grad(table, [3, 2, 1, 0], table.detach())
    opt = fusedopt.SGD([table], 1.0, backend=backend)
    opt.step()
    assert table.flatten().tolist() == [-3, -1, 1, 3]
    table.grad = make_sparse_grad(table, [1], values := torch.ones(1, 1, device=DEVICE))
    values.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has no memory"):
        opt.step()


@pytest.mark.parametrize(
    ("rule", "is_identity_at_zero_grad"),
    [
        (lambda p, g, state, group: p - group["lr"] * g.sign(), True),
        (lambda p, g, state, group: p - g.clamp(-0.5, 0.5), True),
        (lambda p, g, state, group: torch.where(g != 0, 0.9 * p - g, p), True),
        (lambda p, g, state, group: p.lerp(p - g, group["lr"]), True),
        (lambda p, g, state, group: p - g.clamp(min=0.5), False),
        (lambda p, g, state, group: p - g.exp(), False),
        (lambda p, g, state, group: torch.where(g >= 0, 0.9 * p, p), False),
    ],
)
def test_sparse_step_skips_rows_only_if_rule_is_identity_at_zero_grad(rule, is_identity_at_zero_grad):
    sparse_params = make_params([(6, 3)])
    dense_params = clone_params(sparse_params)
    set_random_sparse_grads(sparse_params, nnz=3)
    dense_params[0].grad = sparse_params[0].grad.to_dense()
    optimizers = [make_rule_optimizer(rule, params) for params in (sparse_params, dense_params)]
    for opt in optimizers:
        opt.step()
    assert_close(sparse_params, dense_params)
    assert ("may change the other rows" not in optimizers[0].explain()) == is_identity_at_zero_grad


@pytest.mark.huge
def test_sparse_step_updates_table_whose_numel_exceeds_int32(backend):
    """On a CPU, only the pages that are accessed use physical memory."""
    table = torch.empty(2**24 + 2, 128, dtype=torch.bfloat16, device=DEVICE)
    checked_rows = [0, 1, 2**24, 2**24 + 1]
    table[checked_rows] = 1
    values = torch.ones(3, 128, dtype=torch.bfloat16, device=DEVICE)
    table.grad = make_sparse_grad(table, [2**24 + 1, 0, 2**24 + 1], values)
    fusedopt.SGD([table], 0.25, backend=backend).step()
    assert table[checked_rows].mean(1).tolist() == [0.75, 1, 1, 0.5]


@pytest.mark.parametrize("shape", [(), (9,), (0, 3), (9, 1), (70, 7), (3, 2, 5, 5), (3, 2100)], ids=str)
def test_rowwise_adagrad_with_dense_grads_matches_fp64(shape, backend):
    params = make_params([shape, (4, 16)])
    pair = AdagradPair(params, backend, rowwise=True, weight_decay=0.1)
    for _ in range(2):
        set_random_grads(params)
        pair.step_and_compare()
    assert pair.fused_optimizer.state[params[0]]["sum"].shape == shape[:1] + (1,) * (len(shape) - 1)


@pytest.mark.parametrize(
    "change_layout",
    [lambda x: x.contiguous(memory_format=torch.channels_last), lambda x: x.transpose(0, 1), lambda x: x[:, ::2]],
)
def test_rowwise_adagrad_on_noncontiguous_and_misaligned_params_matches_fp64(change_layout, auto_backend):
    params = [change_layout(randn((6, 4, 2, 2))), randn(65)[1:].view(4, 16)]
    pair = AdagradPair(params, auto_backend, rowwise=True)
    set_random_grads(params)
    for i, grad in enumerate([torch.empty_like(params[0]).normal_(), randn(65)[1:].view(4, 16)]):
        params[i].grad = grad
    pair.step_and_compare()
    set_random_sparse_grads(params)
    pair.step_and_compare()


def test_rowwise_adagrad_resumes_from_checkpoint_and_rejects_elementwise_state(backend):
    params = make_params([(10, 4), (5,)])
    resumed_params = clone_params(params)
    opt = fusedopt.RowWiseAdagrad(params, backend=backend)
    resumed_optimizer = fusedopt.RowWiseAdagrad(resumed_params, backend=backend)
    set_random_sparse_grads(params)
    opt.step()
    resumed_optimizer.load_state_dict(copy.deepcopy(opt.state_dict()))
    for source, target in zip(params, resumed_params, strict=True):
        target.data.copy_(source)
    set_random_sparse_grads(params, resumed_params)
    opt.step()
    resumed_optimizer.step()
    assert_equal(take_snapshot(resumed_optimizer), take_snapshot(opt))
    with pytest.raises(ValueError, match=r"of shape \(10, 1\), got shape \(10, 4\)"):
        resumed_optimizer.load_state_dict(torch.optim.Adagrad(params).state_dict())


def test_custom_rule_with_row_mean_matches_tensor_arithmetic(backend):
    def rule(p, g, state, group):
        state["m"] = 0.5 * state.get("m", 0.0) + g
        return p - state["m"] / state.row_mean(state["m"].abs() + 1)

    (p,) = make_params([(5, 21)])
    expected, momentum, opt = p.detach().double(), 0, make_rule_optimizer(rule, [p], backend=backend)
    for _ in range(2):
        set_random_grads([p])
        opt.step()
        momentum = 0.5 * momentum + p.grad
        expected = expected - momentum / (momentum.abs() + 1).mean(1, keepdim=True)
    assert_close([p], [expected])


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda p, g, state, group: p - state.row_mean(g) * state.row_mean(p), "a second row_mean"),
        (
            lambda p, g, state, group: (state.get("s", 0.0, per_row=True), state.__setitem__("s", g), p)[-1],
            "Reduce it with state.row_mean",
        ),
        (lambda p, g, state, group: state.get("s", p, per_row=True), "p as the start"),
    ],
)
def test_unsupported_rowwise_rule_raises_type_error(rule, message):
    set_random_grads(params := make_params([(2, 3)]))
    with pytest.raises(TypeError, match=message):
        make_rule_optimizer(rule, params).step()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.sampled_from([1, 2, 40, 256, 257, 70_000]), st.integers(0, 300)), min_size=1, max_size=4),
    st.integers(1, 20),
    st.booleans(),
)
def test_sparse_adagrad_matches_fp64_for_random_table_sizes(row_counts_and_nnz, column_count, rowwise):
    params = make_params([(row_count, column_count) for row_count, _ in row_counts_and_nnz], torch.float64)
    pair = AdagradPair(params, "auto", rowwise=rowwise, max_grad_norm=5.0, initial_accumulator_value=0.1)
    for param, (_, nnz) in zip(params, row_counts_and_nnz, strict=True):
        set_random_sparse_grads([param], nnz=nnz)
    pair.step_and_compare()
