"""Every backend lowers every IR operation. The programs are written directly in the IR, and the oracle is numpy."""

import numpy as np
import pytest
import torch

from fusedopt import backends
from fusedopt.backends.table import build_table
from fusedopt.compiler import memory_ops
from fusedopt.compiler.expr import Expr
from fusedopt.compiler.graph import make_constant, make_node, make_row_mean, make_yields
from fusedopt.compiler.rounding import scale_element_index
from fusedopt.compiler.scheduler import build_program
from fusedopt.tensors.fingerprint import compute_fingerprints_native
from fusedopt_kernels.ir import BLOCK_SIZE, Instruction, Op, OpGroup, Program, ScalarType
from tests.support import DEVICE, assert_equal

BOOL, INT32, FLOAT32 = ScalarType.BOOL, ScalarType.INT32, ScalarType.FLOAT32
NUMEL = 3 * BLOCK_SIZE + 5  # whole vectors and a tail
SHIFT_COUNT = 7

# The operand type, the result type and the oracle of each ALU operation.
ALU_CASES = {
    Op.CAST: (FLOAT32, INT32, lambda a: a.astype(np.int32)),
    Op.BITCAST: (FLOAT32, INT32, lambda a: a.view(np.int32)),
    Op.BITCAST_CANONICAL_NAN: (FLOAT32, INT32, lambda a: np.where(np.isnan(a), 0x7FC00000, a.view(np.int32))),
    Op.BITCAST_COMPUTED_NAN: (FLOAT32, INT32, lambda a: np.where(np.isnan(a), 0x7FC00000, (a + a).view(np.int32))),
    Op.NEG: (FLOAT32, FLOAT32, np.negative),
    Op.ABS: (FLOAT32, FLOAT32, np.abs),
    Op.FLOOR: (FLOAT32, FLOAT32, np.floor),
    Op.SQRT: (FLOAT32, FLOAT32, np.sqrt),
    Op.SQRT_APPROX: (FLOAT32, FLOAT32, np.sqrt),
    Op.EXP: (FLOAT32, FLOAT32, np.exp),
    Op.LOG: (FLOAT32, FLOAT32, np.log),
    Op.ADD: (FLOAT32, FLOAT32, np.add),
    Op.SUB: (FLOAT32, FLOAT32, np.subtract),
    Op.MUL: (FLOAT32, FLOAT32, np.multiply),
    Op.DIV: (FLOAT32, FLOAT32, np.divide),
    Op.DIV_APPROX: (FLOAT32, FLOAT32, np.divide),
    Op.POW: (FLOAT32, FLOAT32, np.power),
    Op.MAX: (FLOAT32, FLOAT32, np.maximum),
    Op.MIN: (FLOAT32, FLOAT32, np.minimum),
    Op.LT: (FLOAT32, BOOL, np.less),
    Op.LE: (FLOAT32, BOOL, np.less_equal),
    Op.EQ: (FLOAT32, BOOL, np.equal),
    Op.NE: (FLOAT32, BOOL, np.not_equal),
    Op.AND: (INT32, INT32, np.bitwise_and),
    Op.OR: (INT32, INT32, np.bitwise_or),
    Op.XOR: (INT32, INT32, np.bitwise_xor),
    Op.SHR: (INT32, INT32, lambda a, _: (a.view(np.uint32) >> SHIFT_COUNT).view(np.int32)),
    Op.SAR: (INT32, INT32, lambda a, _: a >> SHIFT_COUNT),
    Op.ADD_IF_NONZERO: (INT32, INT32, lambda a, b, c: np.where(a != 0, b + c, b)),
    Op.FMA: (FLOAT32, FLOAT32, lambda a, b, c: a * b + c),
    Op.WHERE: (FLOAT32, FLOAT32, lambda a, b, c: np.where(a < 0, b, c)),
}


def launch_program(backend, program, buffers, scalar_args=(), step=None, column_count=0):
    table = build_table(
        DEVICE,
        [buffers[0].numel()],
        [[buffer.data_ptr()] for buffer in buffers[1:]],
        is_device_scalar=list(map(torch.is_tensor, scalar_args)),
        step_addresses=() if step is None else [step.data_ptr()],
        column_count=column_count,
    )
    first_address = compute_fingerprints_native([buffers[0]]).addresses
    step_tensors = () if step is None else [step]
    inputs = table.pack_inputs([[buffer] for buffer in buffers], first_address, list(scalar_args), step_tensors)
    backends.create_launcher(backend, table, program).launch(program, inputs)


def load_float32(buffer_index):
    return memory_ops.load_buffer(buffer_index, torch.float32, torch.float32)


def build_scalar_program():
    """`buffer0 = device_scalar1 * scalar_arg0 + step`, followed by `step += 1` and `device_scalar2 = scalar_arg0`."""
    step, scalar_arg = memory_ops.load_step(), memory_ops.load_scalar_arg(0)
    value = load_float32(0) + (memory_ops.load_device_scalar(1) * scalar_arg + step)
    epilogue = [memory_ops.store_step(step + 1), memory_ops.store_device_scalar(2, scalar_arg)]
    return build_program("test_scalars", [memory_ops.store_buffer(0, value, torch.float32)], epilogue)


def build_index_program():
    return build_program("test_index", [memory_ops.store_buffer(0, scale_element_index(), torch.int32)])


def build_block_program(op):
    """Reduce the int8 values of buffer 0 to the block scales in buffer 1."""
    result = make_node(op, ScalarType.INT32_HIGH16, memory_ops.load_buffer(0, torch.int8, torch.float32).node)
    return build_program("test_block", [memory_ops.store_block_scale(1, Expr(result))])


def build_barrier_program():
    """Swap buffers 0 and 1."""
    loads = [Instruction(Op.LOAD, FLOAT32, (), k, FLOAT32) for k in (0, 1)]
    stores = [Instruction(Op.STORE, FLOAT32, (k,), 1 - k, FLOAT32) for k in (0, 1)]
    prologue = build_index_program().prologue
    return Program("test_barrier", prologue, (*loads, Instruction(Op.BARRIER, BOOL), *stores), ())


def test_cases_cover_every_operation():
    programs = [build_scalar_program(), build_index_program(), build_barrier_program()]
    programs += map(build_block_program, (Op.BLOCK_MAX, Op.BLOCK_MIN))
    codes = [code for program in programs for code in (program.prologue, program.body, program.epilogue)]
    assert ALU_CASES.keys() == {op for op in Op if op.group is OpGroup.ALU}
    assert ALU_CASES.keys() | {instruction.op for code in codes for instruction in code} == set(Op) - {Op.ROW_MEAN}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("op", ALU_CASES, ids=lambda op: op.name)
def test_alu_operation_matches_numpy(op, backend):
    operand_type, result_type, oracle = ALU_CASES[op]
    inputs = (torch.randn(3, NUMEL) * 4).round(decimals=0 if result_type is BOOL else 3)
    if op is not Op.CAST:  # casting these to an integer is undefined
        inputs[0, :3], inputs[1, 2:5] = torch.tensor([-torch.nan, torch.inf, 0.0]), torch.nan
    operands = [load_float32(k) if operand_type is FLOAT32 else load_float32(k).bitcast(INT32) for k in range(op.arity)]
    if op is Op.WHERE:
        operands[0] = operands[0] < 0
    elif op is Op.BITCAST_COMPUTED_NAN:
        operands[0] += operands[0]
    elif op in (Op.SHR, Op.SAR):
        operands[1] = Expr(make_constant(INT32, SHIFT_COUNT))
    result = Expr(make_node(op, result_type, *(operand.node for operand in operands)))
    output = torch.zeros(NUMEL, dtype=torch.int32 if result_type is INT32 else torch.float32, device=DEVICE)
    program = build_program("test_alu", [memory_ops.store_buffer(3, result, output.dtype)])
    launch_program(backend, program, [*inputs.to(DEVICE), output])
    arrays = inputs.numpy().view(np.float32 if operand_type is FLOAT32 else np.int32)
    expected = torch.from_numpy(oracle(*arrays[: op.arity])).to(output)
    torch.testing.assert_close(output, expected, equal_nan=True)


def test_scalar_reads_and_writes(backend):
    buffer, step = torch.zeros(NUMEL, device=DEVICE), torch.tensor(4.0, device=DEVICE)
    source, target = (torch.tensor(value, dtype=torch.float64, device=DEVICE) for value in (3.0, 0.0))
    launch_program(backend, build_scalar_program(), [buffer], [0.5, source, target], step)
    assert (buffer.tolist(), step.item(), target.item()) == ([5.5] * NUMEL, 5.0, 0.5)


def test_element_index_is_multiplied_with_wraparound(backend):
    output = torch.zeros(NUMEL, dtype=torch.int32, device=DEVICE)
    launch_program(backend, build_index_program(), [output])
    expected = np.arange(NUMEL, dtype=np.int32) * np.int32(scale_element_index().node.immediate)
    assert output.tolist() == expected.tolist()


@pytest.mark.parametrize(("op", "oracle"), [(Op.BLOCK_MAX, max), (Op.BLOCK_MIN, min)], ids=["max", "min"])
@pytest.mark.parametrize("sign", [-1, 1])
def test_block_reduction_ignores_lanes_past_the_end(op, oracle, sign, backend):
    values = sign * torch.randint(1, 128, (NUMEL,), dtype=torch.int8, device=DEVICE)
    scales = torch.zeros(4, dtype=torch.int8, device=DEVICE)
    launch_program(backend, build_block_program(op), [values, scales])
    assert scales.tolist() == [oracle(block.tolist()) for block in values.split(BLOCK_SIZE)]


def test_barrier_orders_loads_before_stores(backend):
    buffers = list(torch.randn(2, NUMEL, device=DEVICE))
    expected = [buffer.clone() for buffer in reversed(buffers)]
    launch_program(backend, build_barrier_program(), buffers)
    assert_equal(buffers, expected)


def test_yielded_pair_is_summed_as_a_dot_product(backend):
    a, b = torch.randn(2, NUMEL, device=DEVICE)
    total = torch.zeros((), dtype=torch.float64, device=DEVICE)
    epilogue = [memory_ops.store_device_scalar(0, memory_ops.load_reduction_result())]
    program = build_program("test_dot", make_yields([load_float32(0).node, load_float32(1).node]), epilogue)
    launch_program(backend, program, [a, b], [total])
    assert total.item() == pytest.approx(np.dot(a.tolist(), b.tolist()), abs=1e-5)


def test_row_mean_is_broadcast_over_its_row(backend):
    a, b, output = torch.randn(3, 5, 21, device=DEVICE)
    mean = Expr(make_row_mean(load_float32(0).node, load_float32(1).node)).cast(FLOAT32)
    program = build_program("test_mean", [memory_ops.store_buffer(2, load_float32(1) + mean, torch.float32)])
    launch_program(backend, program, [a, b, output], column_count=21)
    torch.testing.assert_close(output, b + (a * b).mean(1, keepdim=True))
