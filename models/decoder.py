"""The decoder-only transformer that every family configures."""

import torch
from torch import Tensor

from ..kernels.layout import Norm
from .batch import Batch
from .layers.delta_net import GatedDeltaNet
from .layers.grouped import BorrowingAttention, GroupedAttention
from .layers.latent import LatentAttention
from .layers.layer_inputs import InputGate, LayerInputs
from .layers.mixer import Mixer
from .layers.mlp import Mixture, Mlp
from .layers.side_experts import SideExperts
from .layers.vocabulary import Vocabulary
from .rope import Rope, Rotation
from .spec import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    LayerSpec,
    MixerSpec,
)
from .weights.format import Size
from .weights.loader import Loader

MIXERS = {
    AttentionSpec: GroupedAttention,
    LatentAttentionSpec: LatentAttention,
    DeltaNetSpec: GatedDeltaNet,
}


def _mixer(load: Loader, at: str, spec: MixerSpec, index: int) -> Mixer:
    if isinstance(spec, AttentionSpec) and spec.lender is not None:
        return BorrowingAttention(load, at, spec, index)
    return MIXERS[type(spec)](load, at, spec, index)


class Layer:
    def __init__(self, load: Loader, spec: LayerSpec, index: int) -> None:
        hidden, names = load.config.hidden, load.names
        at = f"{names.root}{names.layer}.{index}."

        def norm(name: str | None) -> Norm | None:
            return load.norm(at + name, hidden) if name else None

        self.mixer_norm = norm(names.mixer_norm)
        self.mixer = _mixer(load, at, spec.mixer, index)
        self.mixer_output_norm = norm(names.mixer_output_norm)
        self.mlp_norm = norm(names.mlp_norm)
        if isinstance(spec.mlp, ExpertsSpec):
            self.mlp = Mixture(load, at, spec.mlp)
        else:
            self.mlp = Mlp(load, [at + name for name in names.up], at + names.down, spec.mlp)
        self.side_experts = spec.side_experts and SideExperts(load, at, spec.side_experts)
        self.mlp_output_norm = norm(names.mlp_output_norm)
        self.input_gate = load.config.layer_inputs and InputGate(load, at, load.config.layer_inputs)
        self.scalar = None
        if names.layer_scalar:
            self.scalar = load.hold(load.vector(at + names.layer_scalar, 1))
        # Its blocks' outputs join the residual in turn, as they are.
        is_normed, is_alone = self.mixer_output_norm or self.mlp_output_norm, load.ranks.size == 1
        self.adds_plainly = is_alone and not (is_normed or load.config.parallel_residual)

    @property
    def sizes(self) -> list[Size]:
        """Of the matrices that every token goes through."""
        parts = self.mixer, self.mlp, self.side_experts, self.input_gate
        return [size for part in parts if part for size in part.sizes]

    @property
    def expert_sizes(self) -> tuple[Size, ...]:
        return (self.side_experts or self.mlp).expert_sizes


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
        self.layer_inputs = config.layer_inputs and LayerInputs(load, config.layer_inputs)
        self.layers = [Layer(load, spec, index) for index, spec in enumerate(config.layers)]
        self._last_writer = self.layers[config.caching_layers - 1]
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
        self.lora.choose(batch.adapters)
        residual = self.vocabulary.embed(batch.tokens)
        if self._positions is not None:
            residual += self._positions.index_select(0, batch.positions)
        inputs = self.layer_inputs.forward(batch.tokens, residual) if self.layer_inputs else None
        rotations, last = self._rotations_at(batch.positions), self._last_with_all_rows(batch)

        update = update_norm = None  # the last MLP's output, which the next norm adds on its way
        for layer in self.layers:
            mixer, is_last, rows = layer.mixer, layer is last, batch.logit_rows
            normed = self._add_norm(residual, update, layer.mixer_norm, update_norm)
            attended = mixer.forward(normed, mixer.rope and rotations[mixer.rope], batch, is_last)
            # Once every cache is written, only the rows that need logits matter.
            if attended is None or (is_last and len(rows) == 0):
                return None
            if is_last:
                attended, residual = attended.index_select(0, rows), residual.index_select(0, rows)
                inputs = None if inputs is None else inputs.index_select(0, rows)
                self.lora.choose(batch.adapters, rows)
                if layer is not self.layers[-1]:
                    batch = batch.of_logit_rows()
                    rotations = self._rotations_at(batch.positions)
            update = self._after_mixer(layer, residual, attended)
            update, update_norm = self._after_mlp(layer, residual, update, inputs)
        return self._add_norm(residual, update, self._final_norm, update_norm)

    def logits(self, states: Tensor) -> Tensor:
        """[R, vocabulary]"""
        return self.vocabulary.logits(states)

    def empty(self, *shape: int) -> Tensor:
        """In the model's type, on its device."""
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def _rotations_at(self, positions: Tensor) -> dict[Rope, Rotation]:
        return {rope: table.at(positions) for rope, table in self._rotations.items()}

    def _last_with_all_rows(self, batch: Batch) -> Layer:
        """Layers that borrow their caches are spared the rows without logits, if there are any."""
        if self._last_writer is self.layers[-1] or batch.cache.keeps_queries:
            return self.layers[-1]
        return self._last_writer if len(batch.logit_rows) < len(batch.tokens) else self.layers[-1]

    def _after_mixer(self, layer: Layer, residual: Tensor, attended: Tensor) -> Tensor:
        """Add the mixer's output to the residual; return the MLP's, in parts [S, T, hidden]."""
        onto = residual if layer.adds_plainly else None
        projected = self.ranks.summed(layer.mixer.out.in_parts(attended, onto), self.dtype)
        if self.config.parallel_residual:
            normed = self._add_norm(residual, None, layer.mlp_norm)
            residual += projected.sum(0)
        else:
            norms = layer.mlp_norm, layer.mixer_output_norm
            normed = self._add_norm(residual, projected, *norms)
        update = self.ranks.summed(layer.mlp.forward(normed, onto), self.dtype)
        return layer.side_experts.forward(residual, update) if layer.side_experts else update

    def _after_mlp(
        self, layer: Layer, residual: Tensor, update: Tensor, inputs: Tensor | None
    ) -> tuple[Tensor | None, Norm | None]:
        """End the layer. Returns what is yet to be added to the residual, and the norm of that."""
        norm = layer.mlp_output_norm
        if layer.input_gate and inputs is not None:
            self._add_norm(residual, update, None, norm)
            update = layer.input_gate.forward(residual, inputs[:, layer.mixer.index])
            norm = layer.input_gate.norm
        if layer.scalar is None:
            return update, norm
        self._add_norm(residual, update, None, norm).mul_(layer.scalar)
        return None, None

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
