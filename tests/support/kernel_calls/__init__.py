"""Each module's `call_*` functions launch some kernels in their usual forms.

Its `slow_*` functions add the forms that take longest to compile.
"""
