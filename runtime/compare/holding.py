"""The weights for a series of engines, of which one copy is held at a time."""

from ...models.model import Model, Outline
from ..config.settings import Placement
from ..engine.loading import load_weights


class HeldWeights:
    def __init__(self) -> None:
        self._model: Model | None = None
        self._quantization: str | None = None

    def of(self, outline: Outline, placement: Placement) -> Model:
        """Loaded anew for another checkpoint or quantisation. Drop the earlier engine first."""
        is_alike = placement.quantization == self._quantization
        if not (self._model and self._model.whole.checkpoint is outline.checkpoint and is_alike):
            self._model = None  # two copies may not fit
            self._model = load_weights(outline, placement)
            self._quantization = placement.quantization
        return self._model
