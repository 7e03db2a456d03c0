import pytest

from sparsegen.runtime.io.destination import Destination
from support.command import gen


@pytest.fixture
def run(tiny):
    """`gen run` on a tiny model. A later `-m` takes its place."""
    return lambda *arguments, **options: gen("run", "-m", tiny("llama"), *arguments, **options)


@pytest.fixture
def interrupted(run, monkeypatch):
    """`run`, stopped as by Ctrl-C once all rows are in the progress file."""

    def interrupt(*_):
        raise KeyboardInterrupt

    def run_and_stop(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(Destination, "finish", interrupt)
            assert run(*arguments, **options).exit_code == 130

    return run_and_stop
