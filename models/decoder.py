"""The decoder-only transformer that every family configures."""

import torch
from torch import Tensor

from ..kernels.layout import Norm
from .batch import Batch
from .layers.delta_net import GatedDeltaNet
from .layers.grouped import GroupedAttention
from .layers.latent import LatentAttention
from .layers.mixer import Mixer
from .layers.mlp import Mixture, Mlp
from .layers.vocabulary import Vocabulary
from .spec import AttentionSpec, DeltaNetSpec, ExpertsSpec, LatentAttentionSpec, LayerSpec
from .weights.loader import Loader

MIXERS = {
    AttentionSpec: GroupedAttention,
    LatentAttentionSpec: LatentAttention,
    DeltaNetSpec: GatedDeltaNet,
}


class Layer:
    def __init__(self, load: Loader, spec: LayerSpec, index: int) -> None:
        hidden, names = load.config.hidden, load.names
        at = f"{names.root}{names.layer}.{index}."

        def norm(name: str | None) -> Norm | None:
            return load.norm(at + name, hidden) if name else None

        self.mixer_norm = norm(names.mixer_norm)
        self.mixer: Mixer = MIXERS[type(spec.mixer)](load, at, spec.mixer, index)
        self.mixer_output_norm = norm(names.mixer_output_norm)
        self.mlp_norm = norm(names.mlp_norm)
        if isinstance(spec.mlp, ExpertsSpec):
            self.mlp = Mixture(load, at, spec.mlp)
        else:
            self.mlp = Mlp(load, [at + name for name in names.up], at + names.down, spec.mlp)
        self.mlp_output_norm = norm(names.mlp_output_norm)


class Decoder:
    def __init__(self, load: Loader) -> None:
        config, names = load.config, load.names
        self.kernels, self.ranks, self.format = load.kernels, load.ranks, load.format
        self.config = config.of_one_rank(self.ranks.size)
        self.vocabulary = Vocabulary(load)
        self.device: torch.device = self.vocabulary.embedding.device
        self.dtype, self.lora = load.dtype, load.lora
        ropes = dict.fromkeys(mixer.rope for mixer in config.mixers if mixer.rope)
        self._rotations = {rope: rope.table(config.context, self.device) for rope in ropes}
        self._positions = None
        if names.positions:
            table = load.plain(names.root + names.positions, config.context, config.hidden)
            self._positions = table.values
        self.layers = [Layer(load, spec, index) for index, spec in enumerate(config.layers)]
        self._final_norm = load.norm(names.root + names.final_norm, config.hidden)
        load.warn_of_unused()
        self.destinations = load.destinations

    def limit_context(self, max_len: int) -> None:
        """Before anything is cached. In place, since graphs may hold the tables."""
        for rope, table in self._rotations.items():
            if rope.short:
                table.angles.copy_(
                    rope.within(max_len).table(len(table.angles), self.device).angles
                )

    def forward(self, batch: Batch) -> Tensor | None:
        """Extend the cache; return final states [R, hidden], or None if no row needs logits."""
        positions = batch.positions
        self.lora.choose(batch.adapters)
        residual = self.vocabulary.embed(batch.tokens)
        if self._positions is not None:
            residual += self._positions.index_select(0, positions)
        rotations = {rope: table.at(positions) for rope, table in self._rotations.items()}

        update = update_norm = None  # the last MLP's output, which the next norm adds on its way
        for layer in self.layers:
            mixer, is_last = layer.mixer, layer is self.layers[-1]
            normed = self._add_norm(residual, update, layer.mixer_norm, update_norm)
            attended = mixer.forward(normed, mixer.rope and rotations[mixer.rope], batch, is_last)
            # Past the last layer's cache, only the rows that need logits matter.
            if attended is None or (is_last and len(batch.logit_rows) == 0):
                return None
            if is_last:
                attended = attended.index_select(0, batch.logit_rows)
                residual = residual.index_select(0, batch.logit_rows)
                self.lora.choose(batch.adapters, batch.logit_rows)
            update = self._after_mixer(layer, residual, attended)
            update_norm = layer.mlp_output_norm
        return self._add_norm(residual, update, self._final_norm, update_norm)

    def logits(self, states: Tensor) -> Tensor:
        """[R, vocabulary]"""
        return self.vocabulary.logits(states)

    def empty(self, *shape: int) -> Tensor:
        """In the model's type, on its device."""
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def _after_mixer(self, layer: Layer, residual: Tensor, attended: Tensor) -> Tensor:
        """Add the mixer's output to the residual; return the MLP's, in parts [S, T, hidden]."""
        projected = self.ranks.summed(layer.mixer.out.in_parts(attended), self.dtype)
        if self.config.parallel_residual:
            normed = self._add_norm(residual, None, layer.mlp_norm)
            residual += projected.sum(0)
        else:
            norms = layer.mlp_norm, layer.mixer_output_norm
            normed = self._add_norm(residual, projected, *norms)
        return self.ranks.summed(layer.mlp.forward(normed), self.dtype)

    def _add_norm(
        self,
        residual: Tensor,
        update: Tensor | None,
        norm: Norm | None,
        update_norm: Norm | None = None,
    ) -> Tensor:
        """As the kernel. A block that has only an output norm reads the residual itself."""
        if norm:
            return self.kernels.add_norm(residual, update, norm, update_norm)
        if update is not None:
            assert update_norm, "a block has a norm before it or after it"
            self.kernels.add_norm(residual, update, update_norm, update_norm)  # only for the sum
        return residual
