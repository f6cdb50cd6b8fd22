"""Compares `step()` under `torch.compile` with eager torch.optim. Compiler caches could hide bugs, and are disabled."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, vector_to_parameters
from torch.optim.lr_scheduler import OneCycleLR, StepLR

import fusedopt
from tests.support import (
    DEVICE,
    FULL_OPTIONS,
    OptimizerPair,
    assert_close,
    compile_as_operator,
    make_params,
    parametrize_optimizers,
    randn,
    set_random_grads,
)
from tests.support.rules import make_rule_optimizer

pytestmark = pytest.mark.filterwarnings("error:.*lr_scheduler.step", "ignore:.*force_disable_caches")
SMALL_SHAPES = [(3, 5), (16,)]


@pytest.fixture(autouse=True)
def compile_counter():
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        yield CompileCounterWithBackend("inductor")


parametrize_compile_functions = pytest.mark.parametrize(
    "compile_step", [torch.compile, compile_as_operator], ids=["after_graph", "in_graph"]
)


def check_compiled_steps(pair, compiled_step, step_count=3):
    """Run `compiled_step` and the reference optimizer on equal random gradients, and compare after each step."""
    for _ in range(step_count):
        set_random_grads(pair.params, pair.reference_params)
        compiled_step()
        pair.reference_optimizer.step()
        pair.check_parity()


@parametrize_optimizers
@pytest.mark.slow_in_interpreter
def test_step_compiles_once_without_warm_up(name, backend, compile_counter):
    pair = OptimizerPair(name, backend)
    check_compiled_steps(pair, compile_as_operator(pair.fused_optimizer.step, fullgraph=True, backend=compile_counter))
    assert compile_counter.frame_count == 1


@pytest.mark.parametrize("wrap_step", [lambda step: step, lambda step: lambda: step()], ids=["method", "lambda"])
@torch._dynamo.config.patch(recompile_limit=1)
def test_step_that_ends_compiled_function_needs_no_graph_or_recompilation(wrap_step, backend, compile_counter):
    pair = OptimizerPair("RMSprop", backend, make_params(SMALL_SHAPES))
    compiled_step = torch.compile(wrap_step(pair.fused_optimizer.step), fullgraph=True, backend=compile_counter)
    for lr, skipped_indices in [(0.1, ()), (0.2, (0,)), (0.3, (1,))]:
        for optimizer, _ in pair.get_optimizers_and_params():
            optimizer.param_groups[0]["lr"] = lr
        set_random_grads(pair.params, pair.reference_params, skip=skipped_indices)
        compiled_step()
        pair.reference_optimizer.step()
        pair.check_parity()
    assert compile_counter.frame_count == 0


def test_step_compiles_with_fullgraph_after_compilation_without_it():
    for fullgraph in (False, True):
        pair = OptimizerPair("SGD", "torch", make_params(SMALL_SHAPES))
        check_compiled_steps(pair, torch.compile(pair.fused_optimizer.step, fullgraph=fullgraph))


@pytest.mark.parametrize("replaces_grads", [False, True])
def test_step_that_ends_compiled_function_sees_its_gradient_edits(replaces_grads):
    pair = OptimizerPair("SGD", "torch", make_params(SMALL_SHAPES))

    def halve_grads_and_step(optimizer, params):
        old_weight = params[0].detach().clone()
        for param in params:
            if replaces_grads:
                param.grad = param.grad / 2
            else:
                param.grad.div_(2)
        optimizer.step()
        return old_weight

    compiled_step = torch.compile(halve_grads_and_step, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        set_random_grads(pair.params, pair.reference_params)
        expected = halve_grads_and_step(pair.reference_optimizer, pair.reference_params)
        assert_close([compiled_step(pair.fused_optimizer, pair.params)], [expected])
        pair.check_parity()


def test_steps_that_one_instruction_repeats_keep_their_order():
    def run_training(optimizer, param):
        def scale_grad_and_step(factor):
            param.grad.copy_(param.detach() * factor)
            optimizer.step()

        return list(map(scale_grad_and_step, (1.0, 2.0, 3.0)))

    pair = OptimizerPair("SGD", "torch", make_params([(3,)]))
    set_random_grads(pair.params, pair.reference_params)
    torch.compile(run_training, fullgraph=True, backend="aot_eager")(pair.fused_optimizer, *pair.params)
    run_training(pair.reference_optimizer, *pair.reference_params)
    pair.check_parity()


def test_compiled_step_uses_group_replaced_inside_graph():
    pair = OptimizerPair("SGD", "torch", make_params(SMALL_SHAPES))
    pair.reference_optimizer.param_groups[0]["lr"], groups = 1.0, pair.fused_optimizer.param_groups

    def replace_group_and_step():
        groups[0] = {**groups[0], "lr": 1.0}
        pair.fused_optimizer.step()

    check_compiled_steps(pair, torch.compile(replace_group_and_step, backend="aot_eager"), 1)


def test_exported_graph_contains_step():
    set_random_grads(params := make_params(SMALL_SHAPES))
    optimizer = fusedopt.SGD(params)
    graph_module, _ = torch._dynamo.export(lambda: optimizer.step())()
    assert torch.ops.fusedopt.step in [node.target for node in graph_module.graph.nodes]


def test_compiled_step_uses_tensor_lr_that_graph_modifies():
    pair, lr = OptimizerPair("SGD", "torch", make_params(SMALL_SHAPES)), torch.tensor(0.5)
    compiled_step = compile_as_operator(lambda: (lr.mul_(0.5), pair.fused_optimizer.step()), fullgraph=True)
    check_compiled_steps(pair, compiled_step, 1)
    pair.fused_optimizer.param_groups[0]["lr"] = lr
    for _ in range(2):
        pair.reference_optimizer.param_groups[0]["lr"] = lr.item() / 2
        check_compiled_steps(pair, compiled_step, 1)


@pytest.mark.parametrize(("name", "use_tensor_lr"), [("SGD", False), ("RMSprop", False), ("RMSprop", True)])
@torch._dynamo.config.patch(recompile_limit=2)  # with `fullgraph=True`, a third compilation raises
@pytest.mark.slow_in_interpreter
def test_step_with_lr_scheduler_compiles_at_most_twice(name, use_tensor_lr, backend):
    pair = OptimizerPair(name, backend, make_params([(16,)], torch.float64))
    if use_tensor_lr:
        for optimizer, _ in pair.get_optimizers_and_params():
            optimizer.param_groups[0]["lr"] = torch.tensor(0.1, dtype=torch.float64)
    schedulers = [OneCycleLR(optimizer, 0.01, total_steps=21) for optimizer, _ in pair.get_optimizers_and_params()]
    compiled_step = compile_as_operator(pair.fused_optimizer.step, fullgraph=True)
    for _ in range(20):
        check_compiled_steps(pair, compiled_step, 1)
        for scheduler in schedulers:
            scheduler.step()


def test_compiled_bound_step_method_supports_lr_scheduler(backend):
    pair = OptimizerPair("Adagrad", backend, make_params(SMALL_SHAPES))
    schedulers = [StepLR(optimizer, 1, 0.5) for optimizer, _ in pair.get_optimizers_and_params()]
    compiled_step = torch.compile(pair.fused_optimizer.step, fullgraph=True)
    for _ in range(3):
        check_compiled_steps(pair, compiled_step, 1)
        for scheduler in schedulers:
            scheduler.step()


@pytest.mark.slow_in_interpreter
def test_compiled_step_uses_lr_assigned_inside_graph(backend):
    pair = OptimizerPair("SGD", backend, make_params(SMALL_SHAPES))

    @torch.compile(fullgraph=True)
    def halve_lr_and_step():
        pair.fused_optimizer.param_groups[0]["lr"] *= 0.5
        pair.fused_optimizer.step()

    for _ in range(3):
        pair.reference_optimizer.param_groups[0]["lr"] *= 0.5
        check_compiled_steps(pair, halve_lr_and_step, 1)


@parametrize_compile_functions
def test_compiled_step_clips_with_missing_gradients(compile_step, backend):
    pair = OptimizerPair("RMSprop", backend, make_params(SMALL_SHAPES), max_grad_norm=0.5)
    compiled_step = compile_step(pair.fused_optimizer.step, fullgraph=True)
    for skipped_indices in [(1,), (), (1,)]:
        set_random_grads(pair.params, pair.reference_params, skip=skipped_indices)
        expected_norm = clip_grad_norm_(pair.reference_params, 0.5)
        compiled_step()
        pair.reference_optimizer.step()
        pair.check_parity()
        torch.testing.assert_close(pair.fused_optimizer.grad_norm, expected_norm)


def test_compiled_graph_reads_weights_before_and_after_step(backend):
    pair = OptimizerPair("RMSprop", backend, make_params(SMALL_SHAPES))

    @torch.compile(fullgraph=True)
    def compute_step_delta():
        initial_weight = pair.params[0].detach().clone()
        pair.fused_optimizer.step()
        return pair.params[0].detach() - initial_weight

    for _ in range(3):
        set_random_grads(pair.params, pair.reference_params)
        initial_reference = pair.reference_params[0].detach().clone()
        pair.reference_optimizer.step()
        assert_close([compute_step_delta()], [pair.reference_params[0] - initial_reference])
        pair.check_parity()


def test_compiled_step_accepts_gradients_computed_inside_graph(backend):
    model = torch.nn.Linear(4, 3, device=DEVICE)
    reference_model, x = copy.deepcopy(model), randn((8, 4))
    fused_optimizer = fusedopt.RMSprop(model.named_parameters(), backend=backend, **FULL_OPTIONS["RMSprop"])
    reference_optimizer = torch.optim.RMSprop(reference_model.parameters(), **FULL_OPTIONS["RMSprop"])

    def compute_loss(weights):
        return (x @ weights["weight"].T + weights["bias"]).square().mean()

    @torch.compile(fullgraph=True)
    def run_training_step():
        weights = {name: p.detach() for name, p in model.named_parameters()}
        fused_optimizer.step(grads=torch.func.grad(compute_loss)(weights))

    for _ in range(3):
        run_training_step()
        reference_optimizer.zero_grad()
        reference_model(x).square().mean().backward()
        reference_optimizer.step()
    assert_close(model.parameters(), reference_model.parameters())


@pytest.mark.parametrize("aliasing", ["param_data", "param_views", "grad_views"])
def test_compiled_step_breaks_graph_for_params_but_not_grads_in_flat_buffer(aliasing, backend):
    params, numels = make_params([(3, 5), (16,), (2, 2)]), [15, 16, 4]
    flat_buffer, has_grad_views = parameters_to_vector(params).detach(), aliasing == "grad_views"
    if aliasing == "param_data":
        vector_to_parameters(flat_buffer, params)
    if aliasing == "param_views":
        params = [chunk.view_as(p).requires_grad_() for p, chunk in zip(params, flat_buffer.split(numels), strict=True)]
    pair = OptimizerPair("RMSprop", backend, params)
    if not has_grad_views:
        set_random_grads(params)
        with pytest.raises(torch._dynamo.exc.Unsupported, match=r"views into a shared buffer.*fullgraph=False"):
            compile_as_operator(pair.fused_optimizer.step, fullgraph=True)()
        pair.check_parity()
    compiled_step = compile_as_operator(pair.fused_optimizer.step, fullgraph=has_grad_views)
    for _ in range(3):
        for param, reference, chunk in zip(params, pair.reference_params, randn(35).split(numels), strict=True):
            param.grad = chunk.view_as(param) if has_grad_views else chunk.view_as(param).clone()
            reference.grad = param.grad.clone()
        compiled_step()
        pair.reference_optimizer.step()
        pair.check_parity()


def test_compiled_step_supports_params_moved_to_flat_buffer_after_compilation(backend):
    pair = OptimizerPair("RMSprop", backend, make_params(SMALL_SHAPES))
    compiled_step = compile_as_operator(pair.fused_optimizer.step)
    check_compiled_steps(pair, compiled_step, 1)
    vector_to_parameters(parameters_to_vector(pair.params).detach(), pair.params)
    check_compiled_steps(pair, compiled_step, 2)


@pytest.mark.slow_in_interpreter
@parametrize_compile_functions
def test_optimizers_sharing_compiled_function_keep_separate_state(compile_step, backend, compile_counter):
    compiled_step = compile_step(lambda optimizer: optimizer.step(), fullgraph=True, backend=compile_counter)
    first_pair, second_pair = (OptimizerPair("SGD", backend, make_params(SMALL_SHAPES)) for _ in range(2))
    for pair in (first_pair, second_pair, first_pair):
        check_compiled_steps(pair, lambda optimizer=pair.fused_optimizer: compiled_step(optimizer), 1)
    second_pair.fused_optimizer, second_pair.params = copy.deepcopy((second_pair.fused_optimizer, second_pair.params))
    check_compiled_steps(second_pair, lambda: compiled_step(second_pair.fused_optimizer), 1)


def test_compiled_step_uses_state_loaded_after_compilation(backend):
    pair = OptimizerPair("RMSprop", backend, make_params(SMALL_SHAPES))
    compiled_step = compile_as_operator(pair.fused_optimizer.step, fullgraph=True)
    check_compiled_steps(pair, compiled_step, 1)
    state_dicts = [copy.deepcopy(optimizer.state_dict()) for optimizer, _ in pair.get_optimizers_and_params()]
    check_compiled_steps(pair, compiled_step, 1)
    for (optimizer, _), state_dict in zip(pair.get_optimizers_and_params(), state_dicts, strict=True):
        optimizer.load_state_dict(state_dict)
    check_compiled_steps(pair, compiled_step, 1)


def test_compiled_stochastic_rounding_is_bitwise_equal_to_eager(backend):
    param_lists = []
    for wrap_step in (lambda step: step, compile_as_operator):
        torch.manual_seed(0)
        param_lists.append(params := make_params(SMALL_SHAPES, torch.bfloat16))
        step = wrap_step(fusedopt.RMSprop(params, backend=backend).step)
        for _ in range(3):
            set_random_grads(params)
            step()
    assert all(map(torch.equal, *param_lists))


def test_compiled_training_step_with_grad_scaler_matches_torch(backend):
    pair = OptimizerPair("SGD", backend, make_params(SMALL_SHAPES), fused=True)
    scalers = [torch.amp.GradScaler(DEVICE.type) for _ in range(2)]

    def run_training_step(optimizer, params, scaler, loss_factor):
        optimizer.zero_grad()
        scaler.scale(sum(p.square().sum() for p in params) * loss_factor).backward()
        scaler.step(optimizer)
        scaler.update()

    run_compiled_step = torch.compile(run_training_step, backend="aot_eager")
    for loss_factor in torch.tensor([torch.inf, 1.0, 0.5], device=DEVICE):
        run_compiled_step(pair.fused_optimizer, pair.params, scalers[0], loss_factor)
        run_training_step(pair.reference_optimizer, pair.reference_params, scalers[1], loss_factor)
        pair.check_parity()


def test_step_operator_passes_opcheck(backend):
    params = [randn(shape) for shape in SMALL_SHAPES]
    optimizer = fusedopt.SGD(params, backend=backend, max_grad_norm=1.0)
    grads, grad_norm = [randn(shape) for shape in SMALL_SHAPES], randn(())
    scalars = [torch.tensor(value) for value in (0.1, 0.01)]
    group_spec = "{0: {'lr': 0, 'weight_decay': 0, 'maximize': False}}"
    arguments = optimizer._compiled_step.handle, params, grads, [], scalars, group_spec, None, None, grad_norm
    assert set(torch.library.opcheck(torch.ops.fusedopt.step.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("mutation", ["halve", "clear"])
def test_traced_state_accesses_keep_their_order_relative_to_step(mutation):
    pair = OptimizerPair("RMSprop", "torch", make_params(SMALL_SHAPES))
    pair.step()

    def mutate_state_and_step(optimizer, params):
        if mutation == "halve":
            optimizer.state[params[0]]["momentum_buffer"].mul_(0.5)
        else:
            optimizer.state.clear()
        optimizer.step()
        return optimizer.state[params[0]]["momentum_buffer"] * 2

    compiled_step = torch.compile(mutate_state_and_step, backend="aot_eager")
    for _ in range(3):
        set_random_grads(pair.params, pair.reference_params)
        actual = compiled_step(pair.fused_optimizer, pair.params)
        assert_close([actual], [mutate_state_and_step(pair.reference_optimizer, pair.reference_params)])
        pair.check_parity()


@pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo raises on an assignment to any optimizer's attribute")
def test_compiled_step_uses_max_grad_norm_assigned_in_traced_code():
    pair = OptimizerPair("SGD", "torch", make_params(SMALL_SHAPES), max_grad_norm=100.0)

    @torch.compile(backend="aot_eager")
    def run_clipped_step(max_grad_norm):
        pair.fused_optimizer.max_grad_norm = max_grad_norm
        pair.fused_optimizer.step()

    for max_grad_norm in (0.1, 0.3, 0.2):
        set_random_grads(pair.params, pair.reference_params)
        run_clipped_step(max_grad_norm)
        clip_grad_norm_(pair.reference_params, max_grad_norm)
        pair.reference_optimizer.step()
        pair.check_parity()


@parametrize_compile_functions
def test_compiled_step_with_error_if_unused_raises_without_gradients(compile_step):
    with pytest.raises(RuntimeError, match="no gradient for parameter 0"):
        compile_step(fusedopt.SGD(make_params(), error_if_unused=True).step, backend="aot_eager")()


def test_compiled_step_supports_aliased_params():
    params, reference_params = make_params([(4,)]), make_params([(4,)])
    reference_params[0].data.copy_(params[0])
    for param_list in (params, reference_params):
        param_list.append(torch.nn.Parameter(param_list[0].data))
    pair = OptimizerPair("SGD", "torch", params, reference_params=reference_params)

    @torch.compile(backend="aot_eager")
    def clone_params_and_step():
        return [p.clone() for p in params], pair.fused_optimizer.step()

    check_compiled_steps(pair, clone_params_and_step)


def test_overridden_step_with_lr_scheduler_compiles_without_graph_break():
    class CustomSGD(fusedopt.SGD):
        def step(self):
            return super().step()

    pair = OptimizerPair("SGD", "torch", make_params(SMALL_SHAPES))
    pair.fused_optimizer = CustomSGD(pair.params, **FULL_OPTIONS["SGD"])
    StepLR(pair.fused_optimizer, 5)
    check_compiled_steps(pair, torch.compile(lambda: pair.fused_optimizer.step(), fullgraph=True, backend="aot_eager"))


@pytest.mark.parametrize("key", ["it's", 'say "lr"', "back\\slash"])
def test_compiled_step_supports_any_string_as_group_key(key):
    param = torch.zeros(2, device=DEVICE)
    param.grad = torch.ones_like(param)
    opt = make_rule_optimizer(lambda p, g, state, group: p - group[key] * g, [param], **{key: torch.tensor(2.0)})
    compile_as_operator(opt.step, fullgraph=True, backend="aot_eager")()
    assert param.tolist() == [-2, -2]
