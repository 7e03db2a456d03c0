"""Rank 0's runner. All ranks get every plan and all the logits, so they draw the same tokens."""

from typing import cast

from ...scheduler.plan import Plan
from ...worker.packing import Ints
from ...worker.runner import PendingStep, Runner, Sampled
from .group import RankGroup


class MirroredRunner(Runner):
    @property
    def _group(self) -> RankGroup:
        return cast(RankGroup, self._decoder.ranks)

    def launch(self, plan: Plan) -> PendingStep:
        with self._group.together("launch", plan):
            return super().launch(plan)

    def guide(self, pending: PendingStep, request_slots: list[int], masks: Ints) -> None:
        with self._group.together("guide", request_slots, masks):
            super().guide(pending, request_slots, masks)

    def collect(self, pending: PendingStep) -> Sampled:
        with self._group.together():
            return super().collect(pending)
