"""LoRA adapters, chosen for each token."""

from torch import Tensor

from ..layout import Activation, LowRank
from .layers import activate


def add_low_rank(
    y: Tensor,
    x: Tensor,
    stack: LowRank,
    adapters: Tensor,
    activation: Activation | None = None,
    gated: bool = False,
) -> Tensor:
    for number in filter(None, adapters.unique().tolist()):
        rows = (adapters == number).nonzero()[:, 0]
        lows = (x[rows] @ stack.down[number - 1].T).chunk(stack.sections, 1)
        ups, outputs = stack.up[number - 1].chunk(stack.sections, 1), y.chunk(stack.sections, 1)
        for low, up, section in zip(lows, ups, outputs, strict=True):
            section.index_add_(0, rows, low @ up)
    return activate(y, activation, gated) if activation else y
