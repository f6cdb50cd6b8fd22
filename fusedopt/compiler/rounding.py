"""Builders for the conversions of fp32 results to 16 and 8 bits, and for their random bits.

The conversions are traced like a rule, so no backend has rounding modes of its own. Integers are int32, and wrap.
"""

from __future__ import annotations

import torch

from fusedopt_kernels.ir import Op, ScalarType

from .expr import Expr, where
from .graph import Node, make_constant, make_node

FLOAT32, INT32, INT32_HIGH16 = ScalarType.FLOAT32, ScalarType.INT32, ScalarType.INT32_HIGH16
ARITHMETIC_OPS = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.FMA)
SIGN_BIT = -(2**31)
BFLOAT16_MASK = -0x10000
FLOAT16_NOISE_UNIT_BITS = (127 - 37) << 23
"""The fp32 value 2**-37, which divides the spacing of fp16's subnormals into 2**13 parts."""
MAX_EXACT_STEP = 2**24
"""The value at which adding 1 no longer changes an fp32 step counter."""
WEYL_WINDOW_BITS = 10
WEYL_INCREMENTS = tuple(int(x % 1 * 2**32) | 1 for x in ((1 + 5**0.5) / 2, 2**0.5, (1 + 3**0.5) / 2, (5 + 5**0.5) / 10))
"""Fractions of 2**32 whose continued fractions have only small terms, which gives the lowest discrepancy."""
CODE_ULP = 1 << 20
"""The distance between two adjacent 8-bit codes, in fp32 ulps."""
HALF_CODE_ULP = Expr(make_constant(INT32, CODE_ULP // 2))
"""The value of `random_bits` with which `quantize_block` rounds to nearest."""


def increment_step_cyclically(step: Expr) -> Expr:
    """Return `step + 1`. From `MAX_EXACT_STEP` on, cycle through 65,536 values so that the random bits still vary."""
    bits = step.bitcast(INT32)
    return where(step < MAX_EXACT_STEP, step + 1, ((bits & -0x10000) | ((bits + 1) & 0xFFFF)).bitcast(FLOAT32))


def _hash_int32(x: Expr) -> Expr:
    """Hash `x` bijectively. The constants are from Chris Wellons's hash-prospector."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


def scale_element_index() -> Expr:
    """Return the element's index times the hash's first multiplier. A kernel strength-reduces it to an addition."""
    return Expr(Node(Op.ELEMENT_INDEX, INT32, immediate=0x21F0AAAD, compute_type=FLOAT32))


def generate_random_bits(seed: Expr, step: Expr, param: Expr, grad: Expr) -> Expr:
    """Return a hash of the arguments and of the element's index, all of which are equal across replicas.

    Only its upper bits are well mixed. `step` varies them under a constant gradient. `param` and `grad` vary them when
    the step counter restarts, as it does if each round of training has a new optimizer.
    """
    key = _hash_int32(_hash_int32(step.bitcast(INT32)) + seed.cast(INT32))
    x = (scale_element_index() + key + grad.bitcast(INT32)) ^ param.bitcast(INT32)
    x += x >> 16
    return x * (x + 0x735A2D97)  # squaring mixes as well as a second shift and multiplication would


def generate_weyl_bits(seed: Expr, step: Expr) -> Expr:
    """Return 20 bits for `quantize_block`, from a Weyl sequence over the steps.

    A slow moving average changes by about 1% of the code spacing per step. With independent random bits its code
    would change at random intervals, and could be several times too small after a long decay. A low-discrepancy
    sequence makes the intervals nearly regular.

    One such sequence would be nearly constant over the steps of a gradient with a resonant period. So each window of
    steps has its own offset and increment. Both are per-tensor scalars, and so cost nothing per element.
    """
    step_count = where(step < MAX_EXACT_STEP, step.cast(INT32), step.bitcast(INT32))
    offset = _hash_int32(_hash_int32(seed.cast(INT32)) + (step_count >> WEYL_WINDOW_BITS))
    increment = Expr(make_constant(INT32, WEYL_INCREMENTS[0]))
    for index, alternative in enumerate(WEYL_INCREMENTS[1:], 1):
        increment = where((offset & (len(WEYL_INCREMENTS) - 1)) == index, alternative, increment)
    return (scale_element_index() + (step_count * increment + offset)) >> 12


def _get_canonical_bits(x: Expr) -> Expr:
    # With a constant operand, a compiler may reduce the operation to a copy of its other operand.
    is_computed = x.node.op in ARITHMETIC_OPS and all(operand.op is not Op.CONSTANT for operand in x.node.operands)
    return Expr(make_node(Op.BITCAST_COMPUTED_NAN if is_computed else Op.BITCAST_CANONICAL_NAN, INT32, x.node))


def round_stochastic(x: Expr, dtype: torch.dtype, random_bits: Expr, buffer_index: int) -> Expr:
    """Return a value that a store converts to one of the two `dtype` values around `x`, with the mean `x`.

    Uniform noise is added to the bits that are then truncated, so a representable `x` is unchanged. Each buffer
    multiplies `random_bits` by a different odd constant, which decorrelates their rounding errors.
    """
    x, noise = x.cast(FLOAT32), random_bits * pow(0x915F77F5, buffer_index - 1, 2**32)
    if dtype is torch.bfloat16:
        return ((_get_canonical_bits(x) + (noise >> 16)) & BFLOAT16_MASK).bitcast(FLOAT32)
    # fp16's subnormals are evenly spaced. So they get centered noise, and the store rounds them to nearest. The noise
    # vanishes with `x`, so that zero stays zero. NaN takes this branch too, since integer noise could overflow it.
    noise, magnitude = noise >> 19, abs(x)
    noise_unit = magnitude.bitcast(INT32).minimum(FLOAT16_NOISE_UNIT_BITS).bitcast(FLOAT32)
    subnormal = (noise.cast(FLOAT32) - (2**13 - 1) / 2) * noise_unit + x
    return where(magnitude >= 2**-14, ((x.bitcast(INT32) + noise) & -0x2000).bitcast(FLOAT32), subnormal)


def round_nearest_even(x: Expr, dtype: torch.dtype) -> Expr:
    """Round `x` for a store as `dtype`. For any type but bf16, the store instruction does the rounding."""
    if dtype is not torch.bfloat16:
        return x
    bits = _get_canonical_bits(x.cast(FLOAT32))
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & BFLOAT16_MASK).bitcast(FLOAT32)


def split_master_weight(x: Expr) -> tuple[Expr, Expr]:
    """Return the nearest bf16 value, and an int32 whose lower 16 bits are the signed distance to `x` in fp32 ulps.

    Ties round away from zero. Ties to even would need both +0x8000 and -0x8000, and so a 17th bit.
    """
    bits = _get_canonical_bits(x)
    return ((bits + 0x8000) & BFLOAT16_MASK).bitcast(FLOAT32), bits


def join_master_weight(weight: Expr, master_bits: Expr) -> Expr:
    """The inverse of `split_master_weight`.

    If the user has overwritten `weight` with zero or infinity, stale `master_bits` could give NaN, and are ignored.
    """
    x = (weight.bitcast(INT32) + master_bits).bitcast(FLOAT32)
    return where(x == x, x, weight)


def quantize_block(x: Expr, random_bits: Expr, *, is_divisor: bool) -> tuple[Expr, Expr]:
    """Return an 8-bit code per element and a scale per block, each in the top byte of an integer.

    A code is the exponent and the top 3 mantissa bits of an fp32 value, relative to the exponent in the scale. Code 0
    is zero. The spacing is logarithmic, so small values stay accurate beside large ones, and rescaling is exact.

    A block with a negative value has an odd scale, a sign bit in each code, and a dynamic range of at least 2**14.
    Any other block has an even scale and a range of 2**30, which second moments need. A value below the range rounds
    to zero or to code 1, without bias if the block's maximum exceeds 2**-90. With `is_divisor`, it always rounds
    to code 1.
    """
    bits = _get_canonical_bits(x.cast(FLOAT32))
    if bits.node.is_uniform:  # a block reduction needs a per-element operand
        bits = bits | (scale_element_index() & 0)
    rounded = (bits + random_bits).cast(INT32_HIGH16)
    magnitude = rounded & 0x7FF00000
    block_sign = Expr(make_node(Op.BLOCK_MIN, INT32_HIGH16, rounded.node)) & SIGN_BIT
    block_max = Expr(make_node(Op.BLOCK_MAX, INT32_HIGH16, magnitude.node))
    dynamic_range = where(block_sign == 0, _make_exponent(30), _make_exponent(15))
    base = ((block_max - dynamic_range).clamp(min=0) & 0x7F000000) | (block_sign >> 8)
    if is_divisor:
        min_code = magnitude.minimum(CODE_ULP)
    else:
        # Adding exponents multiplies, so the threshold is a uniform fraction of the value of code 1. It must fall as
        # `random_bits` rises: otherwise the values that should flush an element to zero would also round it up.
        fraction = (random_bits.cast(FLOAT32) * (-1.125 / 2**20) + 1.125).bitcast(INT32)
        bias = base.maximum(_make_exponent(20)) - _make_exponent(127)  # the threshold must not underflow
        threshold = fraction.cast(INT32_HIGH16) + bias
        min_code = where(magnitude > threshold, Expr(make_constant(INT32_HIGH16, CODE_ULP)), 0)
    # `rounded - magnitude` is the sign. A GPU can add in its multiplier, whereas masks occupy its integer pipe.
    return (((magnitude - base).maximum(min_code) << 4) - magnitude) + rounded, base << 1


def dequantize_block(code: Expr, scale: Expr) -> Expr:
    """The inverse of `quantize_block`."""
    sign_mask = scale << 7
    magnitude_mask = 0x0FF00000 - (sign_mask >> 4)
    shifted = Expr(make_node(Op.SAR, INT32_HIGH16, code.node, make_constant(INT32, 4)))
    operands = shifted & magnitude_mask, shifted & (magnitude_mask + sign_mask), scale >> 1
    bits = Expr(make_node(Op.ADD_IF_NONZERO, INT32_HIGH16, *(operand.node for operand in operands)))
    return bits.cast(INT32).bitcast(FLOAT32)


def _make_exponent(exponent: int) -> Expr:
    return Expr(make_constant(INT32_HIGH16, exponent << 23))
