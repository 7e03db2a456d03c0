import weakref
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

from sparsegen.runtime import SetupError
from sparsegen.runtime.engine import residence
from sparsegen.runtime.engine.assembly import Blueprint
from sparsegen.runtime.worker import parking
from support.engines import LOSSLESS, generate, load, prompts
from support.targets import on_devices


@pytest.fixture(autouse=True)
def parks_on_a_cpu_too(monkeypatch):
    monkeypatch.setattr(residence, "PARKING_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(parking, "PIECE_BYTES", 10_000)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)


def outputs(engine):
    return [row.logprobs for row in generate(engine, prompts(70, 9), max_tokens=4, logprobs=0)]


def changed(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name: tensor + 0.05 * torch.randn_like(tensor) for name, tensor in tensors.items()}


def held_bytes(engine):
    storages = parking.storages_in(engine.model.decoder)
    return sum(storage.nbytes() for storage in storages if storage.device == engine.model.device)


@on_devices
@pytest.mark.parametrize(
    ("name", "settings"),
    [("llama-biased-tied", LOSSLESS), ("deepseek-v3", {"quantization": "fp8"})],
)
def test_it_wakes_as_it_slept_but_for_the_updates(tiny, target, name, settings):
    engine, awake = (load(tiny(name), target, **settings) for _ in range(2))
    before, cache = outputs(engine), weakref.ref(engine.runner.cache)
    for _ in range(2):
        engine.sleep()
    assert held_bytes(engine) == 0 < held_bytes(awake)
    assert cache() is None
    for _ in range(2):
        engine.wake()
    assert outputs(engine) == before
    assert engine.stats.cached_prompt_tokens == 0

    engine.sleep()
    new = changed(tiny(name))
    for each in (engine, awake):
        each.update_weights(new)
    assert held_bytes(engine) == 0
    engine.wake()
    assert outputs(engine) == outputs(awake) != before


def test_it_neither_generates_asleep_nor_sleeps_while_generating(tiny):
    engine = load(tiny("llama"))
    unfinished = engine.generate(["a", "b"])
    next(unfinished)
    with pytest.raises(SetupError, match="still generating"):
        engine.sleep()
    unfinished.close()
    engine.sleep()
    with pytest.raises(SetupError, match=r"asleep; call wake\(\)"):
        engine.complete(["a"])
    engine.wake()
    assert engine.complete(["a"], max_tokens=1)[0].error is None


def test_without_room_it_sleeps_on(tiny, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    engine = load(tiny("llama"))
    before = outputs(engine)
    engine.sleep()
    with monkeypatch.context() as patch, pytest.raises(SetupError, match="out of memory"):
        patch.setattr(Blueprint, "build", out_of_memory)
        engine.wake()
    assert held_bytes(engine) == 0
    engine.wake()
    assert outputs(engine) == before


@pytest.mark.usefixtures("forked_ranks")
def test_ranks_sleep_and_wake_together(tiny):
    alone, new = load(tiny("llama")), changed(tiny("llama"))
    alone.update_weights(new)
    with closing(load(tiny("llama"), tensor_parallel_size=2)) as engine:
        outputs(engine)
        engine.sleep()
        engine.update_weights(new)
        engine.wake()
        assert outputs(engine) == [pytest.approx(row, abs=1e-4) for row in outputs(alone)]
