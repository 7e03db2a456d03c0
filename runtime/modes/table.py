"""The one place where a mode's name decides anything."""

from typing import NamedTuple

from msgspec.structs import replace

from ...kernels.backend import Kernels
from ...models.batch import CacheTensor
from ...models.config import DecoderConfig
from ...models.costs import layer_bytes, step_bytes, token_weights
from ...models.decoder import Decoder
from ..config.options import Options
from ..config.settings import Eviction
from ..errors import SetupError, log
from ..scheduler.policies import Bounded, Dense, Lossless, Policy, Rectified
from ..worker.cache import entry_tensors, token_bytes
from .lossless.drafting import StepCosts
from .sparse.selectors import LowBitSelector, MinMaxSelector, Selector

SELECTORS = {"lowbit": LowBitSelector, "minmax": MinMaxSelector}


class Pace(NamedTuple):
    """How a kind of device departs from reading bytes at a fixed rate."""

    layer_bytes: int  # the time that a layer's small kernels take
    selection_bytes: int  # and those that choose its blocks
    scoring: float  # the time of scoring over that of reading the summaries
    free_tokens: int
    free_queries: int  # (token, query head) pairs to a KV head


# From `gen bench --kernels` on an H100 and on two cores of an EPYC; the byte counts are estimates.
PACES = {
    "cuda": Pace(48 << 20, 48 << 20, scoring=1.4, free_tokens=256, free_queries=128),
    "cpu": Pace(4 << 20, 8 << 20, scoring=16, free_tokens=10, free_queries=19),
}


def settle_mode(options: Options, config: DecoderConfig) -> Options:
    """A model with an indexer runs only as it was trained, which is then the default."""
    if options.mode == "evict" and not config.indexer:
        _check_eviction(options.eviction, config, options.capacity.max_model_len or config.context)
    if not config.indexer or options.mode == "dense":
        return options
    if options.is_default:
        if options.sparsity != Options.resolve(None, {}).sparsity:
            log.warning("a model with an indexer of its own has no use for sparse settings")
        return replace(options, name="dense", mode="dense")
    raise SetupError(
        f"{options.mode} mode cannot run on this model: its own trained indexer already picks the "
        f"{config.indexer.tokens:,} tokens that a query reads; name no mode, or --dense"
    )


def _check_eviction(eviction: Eviction, config: DecoderConfig, max_len: int) -> None:
    if eviction.kv_budget >= max_len:
        return
    if (window := min(window or max_len for window in config.windows)) < max_len:
        raise SetupError(
            f"evict mode cannot run on this model: some layers see the last {window:,} tokens "
            "only, and an entry that survives eviction no longer tells how old it is; "
            f"use --sparse, or keep rows within that window with --max-model-len {window}"
        )
    if eviction.survivors <= eviction.protected_tokens + eviction.window:
        raise SetupError(
            f"a --kv-budget of {eviction.kv_budget:,} leaves nothing to choose beside "
            f"--protected-tokens {eviction.protected_tokens:,}, --evict-window "
            f"{eviction.window} and --evict-every {eviction.interval:,}; "
            "raise it, or lower those"
        )


def budget_of(options: Options, max_len: int) -> Eviction | None:
    """None if no row will ever evict."""
    evicts = options.mode == "evict" and options.eviction.kv_budget < max_len
    return options.eviction if evicts else None


def settle_modes(modes: list[Options], config: DecoderConfig) -> list[Options]:
    """For modes that are set beside dense: a default that comes to the same is left out."""
    settled = (settle_mode(options, config) for options in modes)
    return [options for options in settled if not (options.is_default and options.mode == "dense")]


def build_selector(
    options: Options, config: DecoderConfig, kernels: Kernels, max_len: int
) -> Selector | None:
    """None if every step will be dense."""
    sparsity = options.sparsity
    # Sliding-window layers keep their own window, so a model of nothing else has none to thin.
    can_thin = not all(config.windows) and max_len > sparsity.sparse_from
    if options.mode in ("dense", "evict") or not can_thin:
        return None
    return SELECTORS[sparsity.selector](config, sparsity, kernels)


def build_mode(
    options: Options, decoder: Decoder, max_len: int, step_tokens: int
) -> tuple[Policy, Selector | None]:
    sparsity = options.sparsity
    selector = build_selector(options, decoder.config, decoder.kernels, max_len)
    if selector is None:
        return Bounded() if budget_of(options, max_len) else Dense(), None
    if options.mode == "sparse":
        return Rectified(sparsity), selector
    if sparsity.draft_tokens >= step_tokens:
        raise SetupError(
            f"{sparsity.draft_tokens} drafts are checked in one step with the token before them; "
            "raise --max-num-batched-tokens or lower --draft-tokens"
        )
    entries = entry_tensors(decoder.config, options.placement.kv_cache_dtype)
    return Lossless(sparsity, _step_costs(decoder, entries, selector), step_tokens), selector


def _step_costs(decoder: Decoder, entries: list[CacheTensor], selector: Selector) -> StepCosts:
    config, dtype, pace = decoder.config, decoder.dtype, PACES[decoder.device.type]
    thinned = config.windows.count(None)
    # The paces are for plain weights and heads. These are the bytes read for each that is used.
    per_weight = layer_bytes(decoder) / (token_weights(decoder) * dtype.itemsize)
    channels = config.heads * (config.head_dim + config.value_dim)
    per_channel = token_bytes(entries, dtype, layers=1) / (channels * dtype.itemsize)
    return StepCosts(
        weights=step_bytes(decoder) + config.layers * pace.layer_bytes,
        selection=thinned * pace.selection_bytes,
        cached_token=token_bytes(entries, dtype, thinned),
        scored_token=token_bytes(selector.tensors, dtype, thinned) * pace.scoring,
        free_tokens=pace.free_tokens * per_weight,
        free_queries=max(1, pace.free_queries * per_channel),
    )
