"""The decoder-only transformer that every family configures."""

import torch
from torch import Tensor

from .batch import Batch
from .layers.grouped import GroupedAttention
from .layers.latent import Forms, LatentAttention
from .layers.mlp import Mixture, Mlp
from .layers.vocabulary import Vocabulary
from .loader import Loader


class Layer:
    def __init__(self, load: Loader, index: int) -> None:
        config, names = load.config, load.names
        at = f"{names.root}{names.layer}.{index}."
        self.attention_norm = load.norm(at + names.attention_norm, config.hidden)
        self.attention = (LatentAttention if config.latent else GroupedAttention)(load, at, index)
        self.mlp_norm = load.norm(at + names.mlp_norm, config.hidden)
        if config.experts and index in config.experts.layers:
            self.mlp = Mixture(load, at + "mlp.", config.experts)
        else:
            self.mlp = Mlp(load, [at + name for name in names.up], at + names.down, config.mlp)


class Decoder:
    def __init__(self, load: Loader) -> None:
        config, names = load.config, load.names
        self.kernels, self.ranks = load.kernels, load.ranks
        self.config = config.of_one_rank(self.ranks.size)
        self._head_copies = max(1, self.ranks.size // config.kv_heads)
        self._vocabulary = Vocabulary(load)
        self.embedding, self.head = self._vocabulary.embedding, self._vocabulary.head
        self.device: torch.device = self.embedding.device
        self.dtype: torch.dtype = self.embedding.dtype
        self._angles = self._positions = None
        if config.rope:
            self._angles = config.rope.table(config.context, self.device)
        else:
            self._positions = load.plain(
                names.root + names.positions, config.context, config.hidden
            )
        self._layers = [Layer(load, index) for index in range(config.layers)]
        self._final_norm = load.norm(names.root + names.final_norm, config.hidden)
        # The layers' matrices: those that every token goes through, and the stacks of experts.
        self.products = [p for x in self._layers for p in x.attention.products + x.mlp.products]
        self.stacks = [stack for layer in self._layers for stack in layer.mlp.stacks]

    def forward(self, batch: Batch) -> Tensor | None:
        """Extend the cache; return final states [R, hidden], or None if no row needs logits."""
        kernels = self.kernels
        residual = self._vocabulary.embed(batch.tokens)
        if self._positions is not None:
            residual += self._positions.index_select(0, batch.positions)
        angles = None if self._angles is None else self._angles.index_select(0, batch.positions)

        update = None  # the last block's output, which the next norm adds to the residual
        for layer in self._layers:
            normed = kernels.add_norm(residual, update, layer.attention_norm)
            queries = layer.attention.write(normed, angles, batch.reader)
            # Past the last layer's keys and values, only the rows that need logits matter.
            is_last = layer is self._layers[-1]
            if is_last and len(batch.logit_rows) == 0:
                return None
            attended = layer.attention.attend(queries, batch.reader, is_last)
            if is_last:
                attended = attended.index_select(0, batch.logit_rows)
                residual = residual.index_select(0, batch.logit_rows)
            update = self._after_attention(layer, residual, attended.flatten(1))
        return kernels.add_norm(residual, update, self._final_norm)

    def logits(self, states: Tensor) -> Tensor:
        """[R, vocabulary]"""
        return self._vocabulary.logits(states)

    def whole_groups(self, q: Tensor) -> Tensor:
        """Queries [..., Hq, D] with those of the ranks that cache the same KV head.

        A group chooses its blocks and its survivors together, however the ranks divide it.
        """
        return self.ranks.joined(q, -2, self._head_copies)

    def against_keys(self, q: Tensor, layers: range) -> Tensor:
        """Rotated queries [layers, T, Hq, D], in the form that multiplies cached keys."""
        attentions = [self._layers[layer].attention for layer in layers]
        forms = [each.forms for each in attentions if isinstance(each, LatentAttention)]
        return self.whole_groups(torch.stack(list(map(Forms.absorb, forms, q))) if forms else q)

    def _after_attention(self, layer: Layer, residual: Tensor, attended: Tensor) -> Tensor:
        """Add attention's output to the residual; return the MLP's, in parts [S, T, hidden]."""
        kernels = self.kernels
        projected = kernels.linear_in_parts(attended, layer.attention.out)
        projected = self.ranks.summed(projected, self.dtype)
        if self.config.parallel_residual:
            normed = kernels.add_norm(residual, None, layer.mlp_norm)
            residual += projected.sum(0)
        else:
            normed = kernels.add_norm(residual, projected, layer.mlp_norm)
        return self.ranks.summed(layer.mlp.forward(normed), self.dtype)
