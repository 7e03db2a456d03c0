import pytest


@pytest.fixture
def hopper_tiles(monkeypatch):
    """The interpreter takes the tiles, and so the code paths, of an H100."""
    from sparsegen.kernels.triton_ops import launch

    monkeypatch.setattr(launch, "INTERPRETER", launch.Card(90, 132, 227 * 1024))
    launch.card_of.cache_clear()
    yield
    launch.card_of.cache_clear()
