"""Rank 0's runner. All ranks get every plan and all the logits, so they draw the same tokens."""

from typing import cast

from ..execution.packing import Ints
from ..execution.runner import Flight, Runner, Sampled
from ..planning.plan import Plan
from .team import Team


class MirroredRunner(Runner):
    @property
    def _team(self) -> Team:
        return cast(Team, self._decoder.ranks)

    def launch(self, plan: Plan) -> Flight:
        with self._team.together("launch", plan):
            return super().launch(plan)

    def guide(self, flight: Flight, seats: list[int], masks: Ints) -> None:
        with self._team.together("guide", seats, masks):
            super().guide(flight, seats, masks)

    def collect(self, flight: Flight) -> Sampled:
        with self._team.together():
            return super().collect(flight)
