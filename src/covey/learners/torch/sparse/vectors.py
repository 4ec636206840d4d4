"""Explicit float32 vectors for numba, which would not vectorise loops over gathered rows by itself.

A vector's width is a compile-time property, so it is passed as the length of a tuple, `lanes`. LLVM splits
a wide vector over as many registers as the processor needs.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector{width}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(ir.FloatType(), kind.width))


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, vector: Vector) -> Any:
    first = builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])
    return builder.bitcast(first, context.get_value_type(vector).as_pointer())


def _splat(builder: Any, value: Any, width: int) -> Any:
    one = builder.insert_element(
        ir.Constant(ir.VectorType(value.type, width), None), value, ir.IntType(32)(0)
    )
    return builder.shuffle_vector(one, one, ir.Constant(ir.VectorType(ir.IntType(32), width), None))


@intrinsic
def zeros(_: Any, lanes: Any) -> Any:
    vector = Vector(lanes.count)
    return vector(lanes), lambda context, *_: ir.Constant(context.get_value_type(vector), None)


@intrinsic
def load(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    vector = Vector(lanes.count)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(context, builder, array, args[0], args[1], vector), align=4)

    return vector(array, types.intp, lanes), generate


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _pointer(context, builder, array, args[0], args[1], vector), align=4)

    return types.void(array, types.intp, vector), generate


@intrinsic
def scaled_sum(_: Any, scale: Any, vector: Any, addend: Any) -> Any:
    """scale * vector + addend"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        product = builder.fmul(_splat(builder, args[0], vector.width), args[1], flags=["contract"])
        return builder.fadd(product, args[2], flags=["contract"])

    return vector(types.float32, vector, addend), generate


@intrinsic
def dot(_: Any, first: Any, second: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def eight(vector: Any, start: int) -> Any:
            lanes = ir.Constant(ir.VectorType(ir.IntType(32), 8), list(range(start, start + 8)))
            return builder.shuffle_vector(vector, vector, lanes)

        total = builder.fmul(eight(args[0], 0), eight(args[1], 0))
        for start in range(8, first.width, 8):
            product = builder.fmul(eight(args[0], start), eight(args[1], start), flags=["contract"])
            total = builder.fadd(product, total, flags=["contract"])
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType(), total.type])
        reduce = cgutils.get_or_insert_function(builder.module, kind, "llvm.vector.reduce.fadd.v8f32")
        return builder.call(reduce, [ir.FloatType()(-0.0), total], fastmath=["reassoc"])

    return types.float32(first, second), generate
