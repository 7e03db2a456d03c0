"""Sizes and builds what an engine runs on: its limits, policy, page pool, cache and runner."""

from typing import NamedTuple

from ...models.costs import layer_bytes
from ...models.model import Model
from ..config.options import Options
from ..errors import SetupError
from ..modes.evict.evictor import Evictor, evictor_bytes
from ..modes.table import budget_of, build_mode
from ..parallel.ranks.group import RankGroup
from ..parallel.ranks.mirror import MirroredRunner
from ..scheduler.pages import PagePool
from ..scheduler.policies import Policy
from ..scheduler.scheduler import Limits
from ..worker.cache import Cache, count_pages, entry_tensors, token_bytes
from ..worker.runner import Runner

DEFAULT_LIMITS = {
    "cuda": Limits(request_slots=512, step_tokens=16_384, riding_tokens=384),
    "cpu": Limits(request_slots=128, step_tokens=1024),
}
# With smaller layers, a step's extra attention kernel costs more than sharing the weights saves.
RIDING_LAYER_BYTES = 256 << 20
PAGE_SIZES = {"cuda": 64, "cpu": 16}


class Parts(NamedTuple):
    limits: Limits
    policy: Policy
    pool: PagePool
    runner: Runner
    summary_share: float  # the size of the selector's summaries over that of the cache


def assemble(model: Model, options: Options, max_len: int) -> Parts:
    decoder, capacity, layers = model.decoder, options.capacity, model.config.layers
    usual = DEFAULT_LIMITS[decoder.device.type]
    limits = Limits(
        capacity.max_num_seqs or usual.request_slots,
        capacity.max_num_batched_tokens or usual.step_tokens,
        usual.riding_tokens if layer_bytes(decoder) >= layers * RIDING_LAYER_BYTES else 0,
    )
    policy, selector = build_mode(options, decoder, max_len, limits.step_tokens)
    budget, drafts = budget_of(options, max_len), policy.most_drafts

    entries = entry_tensors(model.config, options.placement.kv_cache_dtype)
    summaries = selector.tensors if selector else []
    tensors, dtype = entries + summaries, model.dtype
    page_size = max(PAGE_SIZES[decoder.device.type], selector.stretch if selector else 1)
    reserved = evictor_bytes(decoder, budget, limits) if budget else 0
    pages = count_pages(decoder, tensors, page_size, capacity, limits, max_len, drafts, reserved)
    pool = PagePool(pages, page_size, capacity.prefix_caching)
    if budget and budget.kv_budget > pool.tokens:
        raise SetupError(
            f"--kv-budget is {budget.kv_budget:,}, but the whole cache holds "
            f"{pool.tokens:,} tokens; lower it, or raise --kv-cache-tokens"
        )
    width = min(pages, pool.pages_for(max_len))
    cache = Cache(decoder, tensors, pages, page_size, limits.request_slots, width)

    # The twins read lengths on the host, which a graph cannot hold.
    can_graph = decoder.device.type == "cuda" and decoder.kernels.backend == "triton"
    graphs = can_graph and not capacity.enforce_eager
    evictor = Evictor(decoder, cache, budget, limits.request_slots) if budget else None
    kind = MirroredRunner if isinstance(decoder.ranks, RankGroup) else Runner
    runner = kind(model, cache, selector, limits, drafts, graphs, evictor)
    summary_share = token_bytes(summaries, dtype, 1) / token_bytes(entries, dtype, 1)
    return Parts(limits, policy, pool, runner, summary_share)
