import gc
import os
import shutil
from functools import cache

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers' thread pools would spin on the same cores. numpy and torch read this on import,
    # here and in every process that a test starts.
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
from hypothesis import settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
    from support import interpreter

    interpreter.speed_up()
    interpreter.keep_broadcast_flags_boolean()

# Imports leave a million objects that live for ever, and each full collection walks them all.
gc.set_threshold(20_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(42)
    yield
    if HAS_GPU:
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """From a name in `CONFIGS` to the folder of that checkpoint."""
    from support.checkpoints import save_tiny

    return cache(lambda name: save_tiny(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def speaker(tmp_path_factory):
    """From whether its markers are tokens to the folder of a model for `support.scripted`."""
    from support.scripted import save_scripted

    return cache(lambda has_markers: save_scripted(tmp_path_factory.mktemp("speaker"), has_markers))


@pytest.fixture
def forked_ranks(monkeypatch):
    """Saves each rank its imports, in tests of what ranks compute and not of how they start."""
    from sparsegen.runtime.parallel.ranks import group
    from support.forked_ranks import ForkedRank

    monkeypatch.setattr(group, "RankProcess", ForkedRank)


@pytest.fixture(scope="session")
def long_model(tiny, tmp_path_factory):
    """A tiny checkpoint whose context is long enough for the shipped settings to skip blocks."""
    from support.checkpoints import edit_json

    @cache
    def lengthened(name, **config):
        folder = shutil.copytree(tiny(name), tmp_path_factory.mktemp(name) / "model")
        edit_json(folder / "config.json", max_position_embeddings=4096, **config)
        return folder

    return lengthened
