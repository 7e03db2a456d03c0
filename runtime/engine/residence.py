"""One rank's hold on its device, which it can give up to a trainer and take back."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from ...models.model import Model
from ..errors import SetupError
from ..scheduler.cache_manager import CacheManager, RowRoom
from ..worker.devices import await_device, device_failures, release_memory
from ..worker.parking import Parking
from ..worker.runner import Runner
from .assembly import Blueprint

PARKING_DEVICES = ("cuda",)  # a CPU's weights are on the host already


class Parts(NamedTuple):
    cache: CacheManager
    runner: Runner
    row_room: RowRoom


class Residence:
    """Awake, it has a cache and a runner. Asleep, it has only its weights, on the host."""

    def __init__(self, model: Model, blueprint: Blueprint) -> None:
        self.model, self._blueprint = model, blueprint
        self._parking: Parking | None = None
        self._parts: Parts | None = self._built()

    @property
    def is_asleep(self) -> bool:
        return self._parts is None

    @property
    def parts(self) -> Parts:
        if self._parts is None:
            raise SetupError("the engine is asleep; call wake() first")
        return self._parts

    def sleep(self) -> None:
        """The graphs go with the runner, since the weights will come back at other addresses."""
        device = self.model.device
        with device_failures():
            await_device(device)
            if device.type in PARKING_DEVICES:
                self._parking = Parking(self.model.decoder, device)
            self._parts = None
            self._vacate()
            self.model.decoder.ranks.least(0, device)  # all ranks have let go of their devices

    def wake(self) -> None:
        """The cache is sized anew, to the memory that is free now. A failure leaves it asleep."""
        with device_failures():
            try:
                release_memory()  # what a trainer has freed
                if self._parking:
                    self._parking.restore()
                self._parts, self._parking = self._built(), None
            except BaseException:
                self._vacate()
                raise

    def writing(self, target: object) -> AbstractContextManager[None]:
        """Within this, the tensors of `target` can be written, asleep or awake."""
        return self._parking.editing(target) if self._parking else nullcontext()

    def _built(self) -> Parts:
        cache, runner = self._blueprint.build(self.model)
        return Parts(cache, runner, self._blueprint.mode.row_room(cache))

    def _vacate(self) -> None:
        if self._parking:
            self._parking.vacate()
        release_memory()
