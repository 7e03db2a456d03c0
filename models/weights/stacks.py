"""Experts that a checkpoint stores in one tensor, presented as a module for each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ..names import ExpertNames

Cut = Callable[[Tensor], Tensor]  # gives a view


@dataclass(frozen=True)
class GptOssExperts(ExpertNames):
    """The experts and the router have biases, and a stack's gate and up outputs alternate.

    A stack is [experts, inputs, outputs], or in MXFP4 `_blocks` [experts, outputs, groups, 16].
    """

    router: str = "router"


# By a stack's suffix: its dimensions, and what an expert's part is called and how it is turned.
_FUSED: dict[str, tuple[int, str, Cut]] = {"": (3, "weight", lambda own: own)}
_GPT_OSS: dict[str, tuple[int, str, Cut]] = {
    "": (3, "weight", Tensor.t),
    "_bias": (2, "bias", lambda own: own),
    "_blocks": (4, "weight_packed", lambda own: own.flatten(1)),
    "_scales": (3, "weight_scale", lambda own: own),
}


def unstacked(name: str, shape: Sequence[int], names: ExpertNames) -> Iterator[tuple[str, Cut]]:
    """The tensors within a stack, the first expert's first, and none within any other tensor."""
    block, _, leaf = name.rpartition(".experts.")
    alternates = isinstance(names, GptOssExperts)
    for stem, modules in (("gate_up_proj", names.up), ("down_proj", (names.down,))):
        for suffix, (dimensions, kind, turn) in (_GPT_OSS if alternates else _FUSED).items():
            if leaf == stem + suffix and len(shape) == dimensions:
                for expert in range(shape[0]):
                    for n, module in enumerate(modules):
                        cut = partial(_part, expert, turn, n, len(modules), alternates)
                        yield f"{block}.experts.{expert}.{module}.{kind}", cut


def _part(expert: int, turn: Cut, part: int, parts: int, alternates: bool, stack: Tensor) -> Tensor:
    own = turn(stack[expert])
    return own[part::parts] if alternates else own.tensor_split(parts)[part]
