"""Triton's interpreter, without the two things that take most of its time and change no result."""

from dataclasses import replace

from triton.runtime import interpreter


def speed_up():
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
