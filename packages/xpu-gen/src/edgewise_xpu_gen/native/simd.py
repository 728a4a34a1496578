"""What Numba lacks: raw addresses, vectors of 32 floats, and atomic counters.

Nothing here checks an address. Loads and stores always move whole vectors, so every row of every
buffer ends in a vector's worth of slack.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 32
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
FLOATS, INTS, _SHORTS = (ir.VectorType(kind, LANES) for kind in (F32, I32, I16))

# The float BIAS + n has the bits BIAS_BITS + n, which converts either way with no instruction.
BIAS, BIAS_BITS = 3 << 22, 0x4B400000
# A quantised group is 32 int8 codes, their scale, -BIAS times the scale, and what a sum of products
# starts from: BIAS_BITS, less what the zero of 4-bit or of 8-bit weights will add.
SCALE_AT, UNBIAS_AT, START_AT, QUANTISED_BYTES = 32, 36, {4: 40, 8: 44}, 48

Builder = Any
Value = Any

_Vector = type("Vector", (types.Type,), {"__module__": __name__})
Vector = _Vector("Vector")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))
ADDRESS = COUNT = types.int64


def emits(result: Any, *parameters: Any) -> Callable[[Callable[..., Value]], Any]:
    """Make a function that writes LLVM instructions callable from compiled code."""

    def decorate(emit: Callable[..., Value]) -> Any:
        def generate(context: Any, b: Builder, signature: Any, packed: Sequence[Value]) -> Value:
            values = cgutils.unpack_tuple(b, packed[0])
            casts = zip(values, signature.args[0], parameters, strict=True)
            value = emit(b, *(context.cast(b, *cast) for cast in casts))
            return context.get_dummy_value() if result is types.void else value

        def typed(context: Any, *arguments: Any) -> Any:
            return result(types.StarArgTuple.from_types(arguments)), generate

        typed.__name__ = emit.__name__
        return intrinsic(typed)

    return decorate


def call(b: Builder, name: str, result: Any, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


def pointer(b: Builder, address: Value, kind: Any, offset: int = 0) -> Value:
    return b.bitcast(b.gep(b.inttoptr(address, I8.as_pointer()), [I64(offset)]), kind.as_pointer())


def read(b: Builder, address: Value, kind: Any, offset: int = 0) -> Value:
    return b.load(pointer(b, address, kind, offset), align=1)


def write(b: Builder, address: Value, value: Value, offset: int = 0) -> None:
    b.store(value, pointer(b, address, value.type, offset), align=1)


def spread(b: Builder, value: Value, lanes: int = LANES) -> Value:
    first = b.insert_element(ir.VectorType(value.type, lanes)(None), value, I32(0))
    return b.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))


def filled(kind: Any, value: float) -> Value:
    return kind([kind.element(value)] * kind.count)


def fma(b: Builder, x: Value, y: Value, z: Value) -> Value:
    return call(b, f"llvm.fma.v{x.type.count}f32", x.type, x, y, z)


def fetch(b: Builder, address: Value, offset: int = 0) -> None:
    """Ask for a cache line. A wrong address does no harm."""
    line = pointer(b, address, I8, offset)
    call(b, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))


def _fold(b: Builder, x: Value, combine: Callable[[Builder, Value, Value], Value]) -> Value:
    while (half := x.type.count // 2) > 0:
        lanes = ir.VectorType(I32, half)
        low, high = (b.shuffle_vector(x, x, lanes(list(range(i, i + half)))) for i in (0, half))
        x = combine(b, low, high)
    return b.extract_element(x, I32(0))


def _larger(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _keep(b: Builder, x: Value, count: Value, other: Value) -> Value:
    inside = b.icmp_signed("<", INTS(list(range(LANES))), spread(b, b.trunc(count, I32)))
    return b.select(inside, x, spread(b, other))


def _exp(b: Builder, x: Value) -> Value:
    """Relative error below 1e-6. Results under 1e-26 become 0, as subnormal numbers are slow."""

    def constant(value: float) -> Value:
        return filled(FLOATS, value)

    tiny = b.fcmp_ordered("<", x, constant(-60))
    x = b.select(b.fcmp_ordered(">", x, constant(80)), constant(80), _larger(b, constant(-61), x))
    shifted = fma(b, x, constant(1.44269504089), constant(BIAS))
    whole = b.fsub(shifted, constant(BIAS))
    x = fma(b, whole, constant(2.12194440e-4), fma(b, whole, constant(-0.693359375), x))
    series = constant(1 / 720)
    for factorial in 120, 24, 6, 2, 1, 1:
        series = fma(b, series, x, constant(1 / factorial))
    power = b.shl(b.add(b.bitcast(shifted, INTS), filled(INTS, 127)), filled(INTS, 23))
    return b.select(tiny, constant(0), b.fmul(series, b.bitcast(power, FLOATS)))


def _quantise(b: Builder, x: Value, address: Value) -> None:
    # As integers, so that a NaN is the largest and reaches the logits through the scale.
    sizes = b.and_(b.bitcast(x, INTS), filled(INTS, 2**31 - 1))
    peak = _fold(b, sizes, lambda b, x, y: b.select(b.icmp_signed(">", x, y), x, y))
    peak = _larger(b, F32(1e-20), b.bitcast(peak, F32))
    shifted = fma(b, x, spread(b, b.fdiv(F32(127), peak)), filled(FLOATS, BIAS))
    codes = b.sub(b.bitcast(shifted, INTS), filled(INTS, BIAS_BITS))
    write(b, address, b.trunc(codes, ir.VectorType(I8, LANES)))
    # Two bits shorter, so that its product with BIAS is exact.
    scale = b.bitcast(b.and_(b.bitcast(b.fmul(peak, F32(1 / 127)), I32), I32(-4)), F32)
    write(b, address, scale, SCALE_AT)
    write(b, address, b.fmul(scale, F32(-BIAS)), UNBIAS_AT)
    total = _fold(b, codes, ir.IRBuilder.add)
    for bits, offset in START_AT.items():
        write(b, address, b.sub(I32(BIAS_BITS), b.shl(total, I32(bits - 1))), offset)


def _store_half(b: Builder, address: Value, x: Value) -> None:
    write(b, address, b.fptrunc(x, ir.VectorType(F16, LANES) if x.type == FLOATS else F16))


def _shorts(b: Builder, x: Value) -> Value:
    return b.trunc(b.bitcast(b.fadd(x, filled(FLOATS, BIAS)), INTS), _SHORTS)


def _zip(b: Builder, x: Value, y: Value, first: int, second: int) -> Value:
    """Lanes from `first` and from `second` in turn, where y's follow x's."""
    return b.shuffle_vector(x, y, INTS([(first, second)[i % 2] + i // 2 for i in range(LANES)]))


def _store_pairs(b: Builder, address: Value, x: Value) -> None:
    shorts = _shorts(b, x)
    write(b, address, _zip(b, shorts, shorts, 0, LANES // 2))


def _interleave(b: Builder, x: Value, y: Value, low: Value, high: Value) -> None:
    x, y = read(b, x, _SHORTS), read(b, y, _SHORTS)
    for out, first in (low, 0), (high, LANES // 2):
        write(b, out, _zip(b, x, y, first, LANES + first))


def _straddle(b: Builder, x: Value, y: Value) -> Value:
    """The second half of x, and the first of y."""
    return b.shuffle_vector(x, y, INTS(list(range(LANES // 2, 3 * LANES // 2))))


def _define(symbol: Any, instruction: Any) -> None:
    function = emits(Vector, Vector, Vector)(instruction)
    overload(symbol)(lambda x, y: (lambda x, y: function(x, y)) if x == y == Vector else None)


_define(operator.add, lambda b, x, y: b.fadd(x, y))
_define(operator.sub, lambda b, x, y: b.fsub(x, y))
_define(operator.mul, lambda b, x, y: b.fmul(x, y))
_define(operator.truediv, lambda b, x, y: b.fdiv(x, y))

load = emits(Vector, ADDRESS)(lambda b, address: read(b, address, FLOATS))
store = emits(types.void, ADDRESS, Vector)(write)
store_halves = emits(types.void, ADDRESS, Vector)(_store_half)
splat = emits(Vector, types.float32)(spread)
keep = emits(Vector, Vector, COUNT, types.float32)(_keep)
"""keep(x, count, other): the first `count` lanes of x, and `other` in the rest."""
larger = emits(Vector, Vector, Vector)(_larger)
largest = emits(types.float32, Vector)(lambda b, x: _fold(b, x, _larger))
total = emits(types.float32, Vector)(lambda b, x: _fold(b, x, ir.IRBuilder.fadd))
exp = emits(Vector, Vector)(_exp)
store_quantised = emits(types.void, Vector, ADDRESS)(_quantise)
store_shorts = emits(types.void, ADDRESS, Vector)(lambda b, at, x: write(b, at, _shorts(b, x)))
store_pairs = emits(types.void, ADDRESS, Vector)(_store_pairs)
"""As int16, each lane of the first half beside its lane of the second."""
interleave = emits(types.void, *[ADDRESS] * 4)(_interleave)
"""interleave(x, y, low, high): pair the int16 of x and y, half of them at each address."""
swap_halves = emits(Vector, Vector)(lambda b, x: _straddle(b, x, x))
splat_halves = emits(Vector, types.float32, types.float32)(
    lambda b, x, y: _straddle(b, spread(b, x), spread(b, y))
)

floats = emits(types.CPointer(types.float32), ADDRESS)(lambda b, at: pointer(b, at, F32))
ints = emits(types.CPointer(types.int64), ADDRESS)(lambda b, at: pointer(b, at, I64))
load_byte = emits(types.uint8, ADDRESS)(lambda b, at: read(b, at, I8))
load_half = emits(types.float32, ADDRESS)(lambda b, at: b.fpext(read(b, at, F16), F32))
store_half = emits(types.void, ADDRESS, types.float32)(_store_half)
prefetch = emits(types.void, ADDRESS)(fetch)

atomic_add = emits(COUNT, ADDRESS, COUNT)(
    lambda b, at, count: b.atomic_rmw("add", pointer(b, at, I64), count, "acq_rel")
)
atomic_load = emits(COUNT, ADDRESS)(lambda b, at: b.load_atomic(pointer(b, at, I64), "acquire", 8))
pause = emits(types.void)(lambda b: call(b, "llvm.x86.sse2.pause", ir.VoidType()))
give_way = emits(types.void)(lambda b: call(b, "sched_yield", I32))
