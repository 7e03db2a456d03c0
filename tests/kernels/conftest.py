import pytest
import torch


@pytest.fixture
def hopper_tiles(monkeypatch):
    """The interpreter takes the tiles, and so the code paths, of an H100."""
    from sparsegen.kernels.triton_ops import launch
    from sparsegen.kernels.triton_ops.attention import extend

    if not torch.cuda.is_available():
        monkeypatch.setattr(extend, "MAX_SPLITS", 4)  # it runs the programs one by one
    monkeypatch.setattr(launch, "INTERPRETER", launch.Card(90, 132, 227 * 1024))
    launch.card_of.cache_clear()
    yield
    launch.card_of.cache_clear()
