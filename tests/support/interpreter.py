"""Triton's interpreter, without the work that takes most of its time and changes no result."""

from dataclasses import replace

from triton.language import core
from triton.runtime import interpreter

TYPE_OF_TUPLE = core._type_for_tuple_values


class LazyTupleType(core.tuple_type):
    """Every operation makes tuples for its shapes, and hardly any asks for their types."""

    def __init__(self, values, fields=None):
        self._arguments = list(values), fields

    def __getattr__(self, name):
        self.__dict__ |= vars(TYPE_OF_TUPLE(*self._arguments))
        return object.__getattribute__(self, name)


def speed_up():
    core._type_for_tuple_values = LazyTupleType

    # It builds a table of all types at each call.
    numpy_type, numpy_types = interpreter._get_np_dtype, {}

    def cached_numpy_type(dtype):
        if (name := dtype.scalar.name) not in numpy_types:
            numpy_types[name] = numpy_type(dtype)
        return numpy_types[name]

    interpreter._get_np_dtype = cached_numpy_type

    # Overflow is worked out for every integer operation, for an assertion that is off.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # The language is patched anew for each call of a device function. Once in a launch is enough,
    # for our functions and for Triton's own.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_if_new(function):
        package = function.__module__.partition(".")[0]
        if package not in patched:
            patched.add(package)
            return patch(function)

    def launch_afresh(*args, **options):
        patched.clear()
        return launch(*args, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_if_new, launch_afresh
