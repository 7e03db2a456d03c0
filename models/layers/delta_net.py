"""Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024): a state of fixed size stands for the past."""

from itertools import accumulate
from operator import itemgetter

import torch
from torch import Tensor

from ...kernels.delta_layout import DeltaInputs, DeltaSizes, DeltaWeights
from ...kernels.layout import Norm
from ..batch import Batch
from ..errors import CheckpointError
from ..rope import Rotation
from ..spec import DeltaNetSpec
from ..weights.destinations import Entry
from ..weights.loader import Loader, Reading
from ..weights.plain import PlainWeight
from .mixer import Mixer

Rows = tuple[str, int, range]  # a module, its outputs, and this rank's


class GatedDeltaNet(Mixer):
    def __init__(self, load: Loader, at: str, spec: DeltaNetSpec, index: int) -> None:
        self.index = index
        at, hidden, ranks = at + "linear_attn.", load.config.hidden, load.ranks
        whole, own = spec.sizes, spec.of_one_rank(ranks.size).sizes
        if spec.kv_heads % ranks.size:
            raise CheckpointError(f"{ranks.size} ranks cannot share {spec.kv_heads} key heads")
        stored = _stored_by_key_head if load.names.delta_by_key_head else _stored_flat
        (wide, wide_order), (narrow, narrow_order) = stored(load, whole, own)
        self._widths = own.channels, own.value_heads * own.value_dim, 2 * own.value_heads

        parts = [load.projection(at + name, n, hidden, rows=rows) for name, n, rows in wide]
        self._ba, self.sizes = None, []
        if all(isinstance(part.weight.value, PlainWeight) for part in parts):
            parts += [load.projection(at + name, n, hidden, rows=rows) for name, n, rows in narrow]
            wide_order = torch.cat([wide_order, len(wide_order) + narrow_order])
        else:  # the gates stay unquantised, as in published checkpoints: their errors compound
            gates = [load.plain_projection(at + name, n, hidden, rows) for name, n, rows in narrow]
            self._ba = load.fused(*gates, order=narrow_order)
            self.sizes.append(self._ba.size)
        self._projection = load.fused(*parts, order=wide_order)

        values, columns = (
            whole.value_heads * whole.value_dim,
            ranks.heads(spec.heads, own.value_dim),
        )
        self.out = load.fused(load.projection(at + "out_proj", hidden, values, columns=columns))
        self.sizes += [self._projection.size, self.out.size]

        heads = ranks.heads(spec.heads, 1)
        logs, biases = (
            load.vector(at + name, spec.heads, torch.float32).then(itemgetter(list(heads)))
            for name in ("A_log", "dt_bias")
        )
        gains = load.vector(at + "norm.weight", own.value_dim, torch.float32)  # never 1 + w
        self.weights = DeltaWeights(
            own,
            convolution=load.hold(_convolution(load, at + "conv1d.weight", whole, own)),
            rates=load.hold(logs.then(torch.exp)),
            biases=load.hold(biases),
            norm=Norm(load.hold(gains), None, load.config.norm_eps),
        )

    def forward(self, x: Tensor, rotation: Rotation | None, batch: Batch, is_last: bool) -> Tensor:
        projected = self._projection(x)
        if self._ba:
            qkv, z, ba = *projected.split(self._widths[:2], 1), self._ba(x)
        else:
            qkv, z, ba = projected.split(self._widths, 1)
        return batch.cache.recur(self, DeltaInputs(qkv, ba, z)).flatten(1)


def _stored_flat(
    load: Loader, whole: DeltaSizes, own: DeltaSizes
) -> list[tuple[list[Rows], Tensor]]:
    """Qwen3.5's modules of qkv and z, then of b and a, each with the order for the kernels."""
    heads, dim = whole.value_heads, whole.value_dim
    wide = [("in_proj_qkv", whole.channels, rows) for rows in _own_channels(load, whole)]
    wide.append(("in_proj_z", heads * dim, load.ranks.heads(heads, dim)))
    narrow = [(name, heads, load.ranks.heads(heads, 1)) for name in ("in_proj_b", "in_proj_a")]
    order = torch.cat([_by_key_head(own), own.channels + torch.arange(own.value_heads * dim)])
    return [(wide, order), (narrow, torch.arange(2 * own.value_heads))]


def _stored_by_key_head(
    load: Loader, whole: DeltaSizes, own: DeltaSizes
) -> list[tuple[list[Rows], Tensor]]:
    """Qwen3-Next's, in which each key head has its q, k, v and z together, and its b and a."""

    def module(name: str, first: int, second: int) -> tuple[list[Rows], Tensor]:
        rows = load.ranks.heads(whole.key_heads, first + second)
        halves = torch.arange(len(rows)).view(own.key_heads, -1).split([first, second], 1)
        order = torch.cat([half.flatten() for half in halves])
        return [(name, whole.key_heads * (first + second), rows)], order

    wide = module("in_proj_qkvz", own.head_channels, own.group * own.value_dim)
    return [wide, module("in_proj_ba", own.group, own.group)]


def _own_channels(load: Loader, whole: DeltaSizes) -> list[range]:
    """This rank's, of all heads' queries, then keys, then values."""
    parts = [(whole.key_heads, whole.key_dim)] * 2 + [(whole.value_heads, whole.value_dim)]
    starts = accumulate((heads * dim for heads, dim in parts), initial=0)
    own = (load.ranks.heads(*part) for part in parts)
    return [range(n + rows.start, n + rows.stop) for rows, n in zip(own, starts, strict=False)]


def _by_key_head(sizes: DeltaSizes) -> Tensor:
    keys = sizes.key_heads * sizes.key_dim
    parts = torch.arange(sizes.channels).tensor_split([keys, 2 * keys])
    return torch.cat([part.view(sizes.key_heads, -1) for part in parts], 1).flatten()


def _convolution(load: Loader, name: str, whole: DeltaSizes, own: DeltaSizes) -> Reading[Tensor]:
    """[taps, this rank's channels]. Every family stores it flat."""
    shape = whole.channels, 1, whole.taps
    channels = torch.cat([torch.tensor(rows) for rows in _own_channels(load, whole)])
    channels = channels[_by_key_head(own)]

    def read(load: Loader) -> Tensor:
        return load.tensors.read(name, shape, load.dtype)[channels, 0].T.contiguous()

    return Reading(read(load), (Entry(name, shape, None),), read)
