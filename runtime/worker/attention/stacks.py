"""Which back ends a cache group gets. Only this module knows them all."""

from collections.abc import Callable
from typing import NamedTuple

from ....models.decoder import Decoder
from ....models.spec import LatentAttentionSpec
from ...config.options import Options
from ...scheduler.scheduler import Limits
from ..cache import GroupCache
from ..cache_layout import CacheLayout
from .backend import AttentionBackend
from .bundles import bundle_bytes
from .dense import DenseBackend
from .indexed import IndexedBackend, scoring_bytes
from .latent import LatentBackend, expanded_channels
from .shared_prefix import SharedPrefixBackend
from .sparse_prefill import SparsePrefillBackend, choice_bytes
from .unpacked import UnpackedBackend

Stacker = Callable[[AttentionBackend], AttentionBackend]


def _nothing(below: AttentionBackend) -> AttentionBackend:
    return below


class Additions(NamedTuple):
    """What a mode puts on the stack of a full group."""

    reader: Stacker = _nothing  # sees queries in the form that multiplies cached keys
    top: Stacker = _nothing  # sees them as the layer made them


def build_stack(
    decoder: Decoder, cache: GroupCache, additions: Additions, limits: Limits, options: Options
) -> AttentionBackend:
    mixer = decoder.config.mixers[cache.layers[0]]
    is_latent = isinstance(mixer, LatentAttentionSpec)
    if cache.window:
        additions = Additions()
    if mixer.top_tokens:
        stack = IndexedBackend(decoder.kernels, cache, mixer.top_tokens)
    else:
        stack = DenseBackend(decoder.kernels, cache)
    if limits.sparse_prefill and not cache.window:
        stack = SparsePrefillBackend(stack, options.prefill)
    if "k_scales" in cache.tensors and not is_latent:
        stack = UnpackedBackend(stack)
    if options.capacity.prefix_caching and not (cache.window or mixer.top_tokens):
        stack = SharedPrefixBackend(stack, decoder.empty(0, mixer.heads, 0), limits)
    stack = additions.reader(stack)
    if is_latent:
        stack = LatentBackend(stack, expands=not mixer.top_tokens)
    return additions.top(stack)


def stack_bytes(decoder: Decoder, layout: CacheLayout, limits: Limits, max_len: int) -> int:
    """A bound on what those back ends hold during a layer."""

    def held(layer: int) -> int:
        mixer, spec = decoder.config.mixers[layer], layout.specs[layer]
        channels = 2 * spec.keys.heads * spec.keys.width
        if mixer.top_tokens:
            return scoring_bytes(max_len)
        if isinstance(mixer, LatentAttentionSpec):
            channels += expanded_channels(mixer)
        elif spec.keys.dtype is None:
            return 0
        return bundle_bytes(channels, max_len, decoder.dtype.itemsize)

    heads = max(mixer.heads for mixer in decoder.config.mixers)
    choice = choice_bytes(heads, limits, max_len) if limits.sparse_prefill else 0
    return choice + max(held(group.layers[0]) for group in layout.groups)
