"""`--sparse`. It acts on the full layers; window layers and recurrent ones read as always."""

from dataclasses import replace
from functools import partial

from ....models.cache_spec import CacheSpec
from ....models.decoder import Decoder
from ....models.model import Outline
from ...config.options import Options
from ...scheduler.policy import Policy
from ...scheduler.scheduler import Limits
from ...worker.attention.stacks import Additions
from ..mode import Mode
from .backend import SparseBackend
from .policy import Rectified
from .selectors import SELECTORS


class SparseMode(Mode):
    def __init__(self, options: Options, outline: Outline, limits: Limits, max_len: int) -> None:
        super().__init__(options, outline, limits, max_len)
        self.sparsity = options.sparsity
        self.sparse_from = self.sparsity.sparse_from
        self.selector = SELECTORS[self.sparsity.selector](self.sparsity)
        self.least_page_size, self.rewind = self.selector.stretch, self.sparsity.rectify_every
        full = [spec for spec in self.entries if not spec.window]
        self.full_layers = len(full)
        # Of one token, in all the full layers.
        self.entry_bytes = sum(spec.token_bytes(outline.dtype) for spec in full)
        summaries = (tensor for spec in full for tensor in self.selector.tensors(spec.keys))
        self.summary_bytes = sum(tensor.token_bytes(outline.dtype) for tensor in summaries)

    @property
    def is_idle(self) -> bool:
        return not self.full_layers or self.max_len <= self.sparsity.sparse_from

    def cache_specs(self) -> list[CacheSpec]:
        def with_summaries(spec: CacheSpec) -> CacheSpec:
            return replace(spec, tensors=(*spec.tensors, *self.selector.tensors(spec.keys)))

        return [spec if spec.window else with_summaries(spec) for spec in self.entries]

    def additions(self, decoder: Decoder) -> Additions:
        self.selector.check_speed(decoder.kernels)
        return Additions(reader=partial(SparseBackend, selector=self.selector))

    def policy(self, decoder: Decoder) -> Policy:
        return Rectified(self.sparsity)

    def _blocks(self) -> tuple[int, float]:
        return self.sparsity.block_size, self.summary_bytes / self.entry_bytes
