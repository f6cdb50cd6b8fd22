"""The IR, the graph builders, the scheduler and the analyses, without a backend."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedopt.backends.triton import insert_barrier
from fusedopt.compiler import analysis, memory_ops
from fusedopt.compiler.expr import Expr
from fusedopt.compiler.graph import make_constant, make_node, make_row_mean, sort_topologically
from fusedopt.compiler.interpreter import evaluate_code, from_bits, to_bits
from fusedopt.compiler.scheduler import build_program, linearize, linearize_expressions
from fusedopt_kernels.gpu.lowering import decode_code, encode_code
from fusedopt_kernels.ir import Op, OpGroup, ScalarType, get_buffer_types

OPERATORS = ["__add__", "__sub__", "__mul__", "maximum", "minimum"]
expression_steps = st.lists(st.tuples(st.sampled_from(OPERATORS), st.integers(0, 99), st.integers(0, 99)), max_size=8)


def load_buffers(count, dtype=torch.float32):
    return [memory_ops.load_buffer(index, dtype, dtype) for index in range(count)]


def store_float32(index, value):
    return memory_ops.store_buffer(index, value, torch.float32)


def list_ops(code):
    return [instruction.op for instruction in code]


def apply_steps(values, steps):
    """Append the result of each `(operator, operand index, operand index)`, on proxies or on tensors."""
    values = list(values)
    for operator, a, b in steps:
        values.append(getattr(values[a % len(values)], operator)(values[b % len(values)]))
    return values[-1]


def test_opcodes_are_distinct():
    """Opcodes are hashes of names, and a collision would silently make one operation an alias of another."""
    assert len(Op.__members__) == len(set(Op))


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(steps=expression_steps)
def test_linearized_code_is_valid_and_computes_the_expression(steps):
    tensors = torch.randn(3, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    code = linearize_expressions(apply_steps(load_buffers(3, torch.float64), steps).node)
    for index, instruction in enumerate(code):
        assert len(instruction.operands) == instruction.op.arity
        assert all(operand < index for operand in instruction.operands)
    assert len(set(code)) == len(code)
    assert decode_code(encode_code(code)) == code
    torch.testing.assert_close(evaluate_code(code, lambda load: tensors[load.immediate]), [apply_steps(tensors, steps)])


def test_linearize_orders_all_reads_before_all_writes():
    a, b = load_buffers(2)
    code = linearize([store_float32(0, a * a), store_float32(1, b + a)])
    assert [op.group for op in list_ops(code)] == [OpGroup.READ] * 2 + [OpGroup.ALU] * 2 + [OpGroup.WRITE] * 2


def test_product_term_is_contracted_to_fma():
    a, b, c = load_buffers(3)
    assert list_ops(linearize_expressions((a * b + c).node))[3:] == [Op.FMA, Op.YIELD]


@pytest.mark.parametrize(
    ("op", "operands", "expected"),
    [
        (Op.ADD, (1.0, 2.0), 3.0),
        (Op.DIV, (-1.0, 0.0), -math.inf),
        (Op.LOG, (0.0,), -math.inf),
        (Op.EXP, (1e3,), math.inf),
    ],
)
def test_constants_fold_with_ieee_semantics(op, operands, expected):
    node = make_node(op, ScalarType.FLOAT64, *(make_constant(ScalarType.FLOAT64, value) for value in operands))
    assert (node.op, node.immediate) == (Op.CONSTANT, expected)


@pytest.mark.parametrize("value", [0.1, -0.0, 1e-45, 3.5e38, math.inf])
def test_float32_constant_has_the_bits_of_torch_cast(value):
    tensor = torch.tensor(value, dtype=torch.float64).float()
    bits = to_bits(ScalarType.FLOAT32, value)
    assert (bits, from_bits(ScalarType.FLOAT32, bits)) == (tensor.view(torch.int32).item(), tensor.item())


def test_uniform_subexpressions_are_hoisted_into_the_prologue_in_float64():
    (x,) = load_buffers(1)
    program = build_program("hoisted", [store_float32(0, x * memory_ops.load_scalar_arg(0).sqrt())])
    assert [i.type for i in program.prologue if i.op is Op.SQRT] == [ScalarType.FLOAT64]
    assert list_ops(program.body) == [Op.LOAD, Op.PHASE_INPUT, Op.MUL, Op.STORE]


def test_row_mean_is_scheduled_into_the_row_phases():
    (x,) = load_buffers(1)
    mean = Expr(make_row_mean(x.node, x.node)).cast(ScalarType.FLOAT32)
    program = build_program("rows", [store_float32(0, x / mean.sqrt())])
    assert list_ops(program.row_reduction) == [Op.LOAD, Op.YIELD, Op.YIELD]
    assert list_ops(program.row_body) == [Op.PHASE_INPUT, Op.CAST, Op.SQRT, Op.YIELD]
    assert list_ops(program.body) == [Op.LOAD, Op.PHASE_INPUT, Op.DIV, Op.STORE]


def test_equal_programs_are_one_object():
    first, second, other = (build_program("scale", [store_float32(0, load_buffers(1)[0] * k)]) for k in (2, 2, 3))
    assert first is second
    assert first is not other


def test_buffer_types_are_storage_types():
    store = memory_ops.store_buffer(2, memory_ops.load_buffer(0, torch.bfloat16, torch.float32), torch.float16)
    assert get_buffer_types(linearize([store])) == {0: ScalarType.BFLOAT16, 2: ScalarType.FLOAT16}


def test_topological_sort_handles_graphs_deeper_than_the_recursion_limit():
    (x,) = load_buffers(1)
    for _ in range(3000):
        x = -x
    assert [node.op for node in sort_topologically([x.node])] == [Op.LOAD] + [Op.NEG] * 3000


def test_divisors_include_transitive_operands_and_exclude_numerators():
    a, b, c = load_buffers(3)
    divisors = analysis.find_divisors([(a / (b.sqrt() + 1) + c.log()).node])
    assert [x.node in divisors for x in (a, b, c)] == [False, True, True]


def test_simplify_at_zero_distinguishes_adagrad_from_weight_decay():
    g, p, s = load_buffers(3)
    lr = memory_ops.load_scalar_arg(0)
    assert analysis.simplify_at_zero((p - lr * (g / (s + g * g).sqrt())).node, g.node) is p.node
    assert analysis.simplify_at_zero((p - lr * (g + 0.1 * p)).node, g.node) is not p.node


def test_barrier_is_inserted_only_if_a_store_is_independent_of_its_load():
    a, b = load_buffers(2)
    dependent = linearize([store_float32(0, a + b)])
    independent = linearize([store_float32(0, a + b), store_float32(1, a)])
    assert insert_barrier(dependent, force=False) == dependent
    assert list_ops(insert_barrier(independent, force=False))[-3:] == [Op.BARRIER, Op.STORE, Op.STORE]
