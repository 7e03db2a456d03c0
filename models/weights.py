"""A decoder's tensors, read from safetensors files or drawn at random."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..kernels.backend import Kernels
from ..kernels.layout import Linear, Norm
from .config import DecoderConfig
from .errors import CheckpointError
from .families import Names

# Gives the tensor of a name and shape, on the model's device and in its dtype.
Source = Callable[[str, tuple[int, ...]], Tensor]


@dataclass(frozen=True, slots=True)
class LayerWeights:
    attention_norm: Norm
    qkv: Linear  # all query heads, then key heads, then value heads
    head_norms: tuple[Norm, Norm] | None
    out: Linear
    mlp_norm: Norm
    up: Linear  # the gate, if there is one, then the up projection
    down: Linear


@dataclass(frozen=True, slots=True)
class Weights:
    embedding: Tensor  # [vocabulary, hidden]
    positions: Tensor | None  # [context, hidden]
    layers: list[LayerWeights]
    final_norm: Norm
    head: Linear


def stored_tensors(
    files: Sequence[Path], names: Names, device: torch.device, dtype: torch.dtype
) -> Source:
    holders = {}
    for path in files:
        try:
            file = safe_open(path, "pt")
        except SafetensorError as error:
            raise CheckpointError(f"{path.name} is damaged or incomplete: {error}") from None
        holders |= dict.fromkeys(file.keys(), file)

    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        spellings = (name, name.removeprefix(names.root), name.replace(names.head, "lm_head"))
        stored = next((spelling for spelling in spellings if spelling in holders), None)
        if stored is None:
            raise CheckpointError(f"tensor {name} is missing")
        tensor = holders[stored].get_tensor(stored)
        if tensor.shape != shape:
            raise CheckpointError(
                f"tensor {name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        # A copy even on the CPU: the mapped file may be unaligned, and may change under us.
        return tensor.to(device, dtype, copy=True)

    return read


def random_tensors(device: torch.device, dtype: torch.dtype) -> Source:
    generator = torch.Generator(device).manual_seed(0)

    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = torch.empty(shape, device=device, dtype=dtype)
        is_norm = len(shape) == 1 and name.endswith(".weight")
        return tensor.fill_(1) if is_norm else tensor.normal_(std=0.02, generator=generator)

    return draw


def assemble(config: DecoderConfig, names: Names, source: Source, kernels: Kernels) -> Weights:
    hidden, dim, prepare = config.hidden, config.head_dim, kernels.prepare_linear

    def norm(name: str, width: int = hidden) -> Norm:
        bias = source(f"{name}.bias", (width,)) if config.layer_norm else None
        return Norm(source(f"{name}.weight", (width,)), bias, config.norm_eps)

    def matrix(name: str, outputs: int, inputs: int) -> Tensor:
        if names.transposed:
            return source(name, (inputs, outputs)).T
        return source(name, (outputs, inputs))

    def linear(modules: list[str], widths: list[int], inputs: int, biased: bool) -> Linear:
        parts = list(zip(modules, widths if len(modules) > 1 else [sum(widths)], strict=True))
        weight = torch.cat([matrix(f"{name}.weight", width, inputs) for name, width in parts])
        if not biased:
            return Linear(weight)
        return Linear(weight, torch.cat([source(f"{name}.bias", (n,)) for name, n in parts]))

    def heads_apart(fused: Tensor) -> Tensor:
        return fused.unflatten(0, (config.heads, 3, dim)).transpose(0, 1).flatten(0, 2)

    def layer(at: str) -> LayerWeights:
        qkv_widths = [config.heads * dim, config.kv_heads * dim, config.kv_heads * dim]
        qkv = linear([at + name for name in names.qkv], qkv_widths, hidden, config.qkv_bias)
        if names.qkv_by_head:
            qkv = Linear(
                heads_apart(qkv.weight), None if qkv.bias is None else heads_apart(qkv.bias)
            )
        head_norms = None
        if config.qk_norm:
            head_norms = (norm(at + names.head_norms[0], dim), norm(at + names.head_norms[1], dim))
        up_names = [at + name for name in names.up]
        return LayerWeights(
            attention_norm=norm(at + names.attention_norm),
            qkv=prepare(qkv),
            head_norms=head_norms,
            out=prepare(linear([at + names.out], [hidden], config.heads * dim, config.out_bias)),
            mlp_norm=norm(at + names.mlp_norm),
            up=prepare(linear(up_names, [config.mlp] * len(up_names), hidden, config.mlp_bias)),
            down=prepare(linear([at + names.down], [hidden], config.mlp, config.mlp_bias)),
        )

    def table(name: str, rows: int) -> Tensor:
        return source(f"{name}.weight", (rows, hidden))

    embedding = table(names.root + names.embedding, config.vocabulary)
    return Weights(
        embedding=embedding,
        positions=None if config.rope else table(names.root + names.positions, config.context),
        layers=[layer(f"{names.root}{names.layer}.{index}.") for index in range(config.layers)],
        final_norm=norm(names.root + names.final_norm),
        head=prepare(
            Linear(embedding if config.tied_head else table(names.head, config.vocabulary))
        ),
    )
