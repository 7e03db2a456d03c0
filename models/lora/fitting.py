"""Whether a model can take its adapters, found with no weights and no values."""

import torch
from torch import Tensor

from ...kernels.backend import Kernels
from ..decoder import Decoder
from ..errors import CheckpointError
from ..model import Outline
from ..weights.choice import running_format
from ..weights.loader import Loader
from ..weights.plain import Plain
from ..weights.tensors import Index, Tensors
from .applying import lora_for

NOWHERE = torch.device("meta")


class _Blanks(Tensors):
    """Tensors of any name, which have only a shape."""

    def dtype_of(self, name: str) -> torch.dtype | None:
        return None

    def shape_of(self, name: str) -> tuple[int, ...]:
        raise CheckpointError(f"tensor {name} is missing")

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, part: Index = ()
    ) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=NOWHERE)[part]


def check_adapters(outline: Outline, quantization: str | None) -> None:
    """Raises what a load would. Only the layers know their matrices, so they are built, empty."""
    if not outline.adapters:
        return
    config, names = outline.config, outline.names
    weights = running_format(outline.stored_format, quantization)
    lora = lora_for(outline.adapters, config, names, weights, NOWHERE)
    Decoder(Loader(config, names, _Blanks(), Plain(), Kernels("torch"), outline.dtype, lora=lora))
