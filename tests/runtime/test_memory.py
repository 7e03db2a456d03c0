import shutil

import pytest
import torch

from sparsegen.runtime.worker.memory import card_share
from support.checkpoints import edit_json
from support.engines import load, prompts, token_ids
from support.targets import GPU


def test_each_engine_on_a_card_has_its_own_share():
    first = card_share(free=90, total=100, held=10, utilization=0.45)
    second = card_share(free=90 - first - 10, total=100, held=10, utilization=0.45)
    assert first == second == 35


def test_a_share_never_takes_what_others_hold():
    assert card_share(free=40, total=100, held=10, utilization=0.94) == pytest.approx(34)
    assert card_share(free=40, total=100, held=10, utilization=0.99) == pytest.approx(39)


@pytest.mark.gpu
def test_two_engines_share_a_card(tiny, tmp_path):
    free, total = torch.cuda.mem_get_info()
    if free < 0.9 * total:
        pytest.skip("needs the card to itself")
    settings = {"kv_cache_tokens": None, "gpu_memory_utilization": 0.4, "max_num_seqs": 8192}
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    edit_json(folder / "config.json", max_position_embeddings=32_768)  # so that rows could fill it
    first, second = (load(folder, GPU, preset="dense", **settings) for _ in range(2))
    assert first.cache.tokens == second.cache.tokens
    assert 0.7 * total < free - torch.cuda.mem_get_info()[0] < 0.8 * total
    assert token_ids(first, prompts(9)) == token_ids(second, prompts(9))
