import pytest

from support.command import gen


@pytest.fixture
def run(tiny):
    """`gen run` on a tiny model. A later `-m` takes its place."""
    return lambda *arguments, **options: gen("run", "-m", tiny("llama"), *arguments, **options)
