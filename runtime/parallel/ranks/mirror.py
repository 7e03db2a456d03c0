"""Rank 0's runner. All ranks get every plan and all the logits, so they draw the same tokens."""

from typing import cast

from torch import Tensor

from ...scheduler.plan import Plan
from ...worker.runner import PendingStep, Runner, Sampled
from ...worker.shape import Ints
from .group import RankGroup


class MirroredRunner(Runner):
    @property
    def _group(self) -> RankGroup:
        return cast(RankGroup, self._decoder.ranks)

    def launch(self, plan: Plan) -> PendingStep:
        with self._group.together("launch", plan):
            return super().launch(plan)

    def guide(self, pending: PendingStep, slots: list[int], masks: Ints) -> None:
        with self._group.together("guide", slots, masks):
            super().guide(pending, slots, masks)

    def collect(self, pending: PendingStep) -> Sampled:
        with self._group.together():
            return super().collect(pending)

    def fill_cache(self) -> None:
        with self._group.together("fill_cache"):
            super().fill_cache()

    def logits(self, *states: Tensor) -> list[Tensor]:
        with self._group.together("logits", *states):
            return super().logits(*states)
