"""The part of a layer through which tokens learn of earlier ones."""

from abc import ABC, abstractmethod

from torch import Tensor

from ..batch import Batch
from ..rope import Rope, Rotation
from ..weights.format import Product, Size


class Mixer(ABC):
    index: int  # of its layer
    rope: Rope | None = None
    out: Product
    sizes: list[Size]  # of its matrices

    @abstractmethod
    def forward(
        self, x: Tensor, rotation: Rotation | None, batch: Batch, is_last: bool
    ) -> Tensor | None:
        """Extend the cache by x [T, hidden], and return what `out` takes, [T, width].

        In the last layer only the logit rows matter, and with none it may return None.
        """
