"""Where tensors come from: safetensors files, or a seeded generator."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .errors import CheckpointError
from .families import Names

Index = tuple[slice, ...]  # of the leading dimensions
SCALE_SUFFIX = ".weight_scale_inv"  # despite its name, a factor
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e8m0fnu)


class Source(Protocol):
    def __call__(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, part: Index = ()
    ) -> Tensor:
        """A part of the tensor of a name and shape, on the device: in `dtype`, unless it is FP8."""
        ...


def stored_tensors(files: Sequence[Path], names: Names, device: torch.device) -> Source:
    holders = {}
    for path in files:
        try:
            file = safe_open(path, "pt")
        except SafetensorError as error:
            raise CheckpointError(f"{path.name} is damaged or incomplete: {error}") from None
        holders |= dict.fromkeys(file.keys(), file)

    def read(name: str, shape: tuple[int, ...], dtype: torch.dtype, part: Index = ()) -> Tensor:
        spellings = (name, name.removeprefix(names.root), name.replace(names.head, "lm_head"))
        stored = next((spelling for spelling in spellings if spelling in holders), None)
        if stored is None:
            raise CheckpointError(f"tensor {name} is missing")
        tensor = holders[stored].get_tensor(stored)  # a view of the mapped file: nothing is read
        if tensor.shape != shape:
            raise CheckpointError(
                f"tensor {name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        if tensor.dtype == torch.uint8 and name.endswith(SCALE_SUFFIX):
            tensor = tensor.view(torch.float8_e8m0fnu)  # 2 ** (byte - 127)
        if tensor.dtype == torch.float8_e4m3fn and len(shape) == 2:
            dtype = tensor.dtype
        elif tensor.dtype not in FLOATS:
            kind = str(tensor.dtype).removeprefix("torch.")
            raise CheckpointError(f"tensor {name} is stored as {kind}, which is not supported")
        # A copy even on the CPU: the mapped file may be unaligned, and may change under us.
        return tensor[part].to(device, dtype, copy=True, memory_format=torch.contiguous_format)

    return read


def random_tensors(device: torch.device) -> Source:
    generator = torch.Generator(device).manual_seed(0)

    def draw(name: str, shape: tuple[int, ...], dtype: torch.dtype, part: Index = ()) -> Tensor:
        tensor = torch.empty(shape, device=device, dtype=dtype)
        is_norm = len(shape) == 1 and name.endswith(".weight")
        whole = tensor.fill_(1) if is_norm else tensor.normal_(std=0.02, generator=generator)
        return whole[part].clone() if part else whole

    return draw
