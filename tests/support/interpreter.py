"""Triton's interpreter, without the work that takes most of its time and changes no result.

That work is on types. Triton still checks each operation, but only once for the same types.
"""

from dataclasses import replace
from types import SimpleNamespace

from triton.language import core
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

TYPE_OF_TUPLE = core._type_for_tuple_values
ONE_ELEMENT = SimpleNamespace(shape=(1,))


def speed_up():
    core._type_for_tuple_values = LazyTupleType
    remember_numpy_types()
    remember_block_types()
    remember_tensor_shapes()
    remember_operand_types()
    patch_the_language_once()

    # Overflow is worked out for every integer operation, for an assertion that is off.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def keep_broadcast_flags_boolean():
    """The interpreter gives a comparison its operands' type, and so broadcasts one as integers.

    Triton 3.6 takes those as a mask, and 3.9 does not. Compiled kernels have no such fault.
    """
    splat = interpreter.InterpreterBuilder.create_splat

    def splat_as_stored(builder, wanted, scalar):
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, core.int1)
        return splat(builder, wanted, scalar)

    interpreter.InterpreterBuilder.create_splat = splat_as_stored


class LazyTupleType(core.tuple_type):
    """Every operation makes tuples for its shapes, and hardly any asks for their types."""

    def __init__(self, values, fields=None):
        self._arguments = list(values), fields

    def __getattr__(self, name):
        self.__dict__ |= vars(TYPE_OF_TUPLE(*self._arguments))
        return object.__getattribute__(self, name)


def remember_numpy_types():
    look_up, known = interpreter._get_np_dtype, {}

    def numpy_type(dtype):
        if (name := dtype.scalar.name) not in known:
            known[name] = look_up(dtype)
        return known[name]

    interpreter._get_np_dtype = numpy_type


def remember_block_types():
    build, known = core.block_type.__init__, {}

    def share_fields(block, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in known:
            build(block, element_ty, shape)
            known[key] = vars(block)
        block.__dict__ = known[key]

    core.block_type.__init__ = share_fields


def remember_tensor_shapes():
    build = core.tensor.__init__

    def copy_fields(tensor, handle, type):
        if not hasattr(type, "tensor_fields"):
            build(tensor, handle, type)
            type.tensor_fields = tensor.shape, tensor.numel, tensor.dtype
        tensor.handle, tensor.type = handle, type
        tensor.shape, tensor.numel, tensor.dtype = type.tensor_fields

    core.tensor.__init__ = copy_fields


def remember_operand_types():
    """Of operations on pairs of elements. numpy broadcasts their operands by itself."""
    check, known = TritonSemantic.binary_op_type_checking_impl, {}

    def kind(operand):
        return operand.type.name if type(operand) is core.tensor else (type(operand), operand)

    def converted(semantic, operand, wanted):
        if type(operand) is not core.tensor:
            return core.tensor(semantic.scalar_constant(operand, wanted.scalar).handle, wanted)
        if operand.type.name == wanted.name:
            return operand
        if operand.dtype.name != wanted.scalar.name:
            operand = semantic.cast(operand, wanted.scalar)
        if operand.type.is_block():
            return core.tensor(operand.handle, wanted)
        return core.tensor(semantic.builder.create_splat(ONE_ELEMENT, operand.handle), wanted)

    def check_once(semantic, lhs, rhs, *rules, **named_rules):
        key = kind(lhs), kind(rhs), *rules, *named_rules.items()
        if not (types := known.get(key)):
            operands = check(semantic, lhs, rhs, *rules, **named_rules)
            types = known[key] = [operand.type for operand in operands]
        return converted(semantic, lhs, types[0]), converted(semantic, rhs, types[1])

    TritonSemantic.binary_op_type_checking_impl = check_once


def patch_the_language_once():
    """Not for each call of a device function: nothing is compiled in this process."""
    patch, patched, nothing_to_undo = interpreter._patch_lang, set(), interpreter._LangPatchScope()

    def patch_if_new(function):
        # Our functions see the language through one module, and Triton's own through another.
        if (package := function.__module__.partition(".")[0]) not in patched:
            patched.add(package)
            patch(function)
        return nothing_to_undo

    def patch_builtin(owner, name, builtin, builder, scope):
        semantic = TritonSemantic(builder)

        def interpreted(*args, _semantic=None, **options):
            return builtin(*args, _semantic=semantic, **options)

        scope.set_attr(owner, name, interpreted)

    interpreter._patch_lang, interpreter._patch_attr = patch_if_new, patch_builtin
