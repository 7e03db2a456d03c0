"""Tensors that wait on the host while another program uses the device.

Only their storage is emptied, so every view and every layer that holds them stays as it is.
"""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, UntypedStorage

PIECE_BYTES = 16 << 20  # torch rounds each pinned allocation up to a power of two
PACKAGE = __name__.partition(".")[0]


class Parking:
    def __init__(self, holder: object, device: torch.device) -> None:
        """Copy all that `holder` has on the device to the host. It stays there until `vacate`."""
        self._is_pinned = device.type == "cuda"
        on_device = (each for each in storages_in(holder) if each.device == device)
        self._copies = {each: list(map(self._host_like, _pieces(each))) for each in on_device}
        self._save(self._copies)

    def vacate(self) -> None:
        for storage in self._copies:
            storage.resize_(0)

    def restore(self) -> None:
        self._restore(self._copies)

    @contextmanager
    def editing(self, holder: object) -> Iterator[None]:
        """Has the tensors of `holder` alone on the device, and keeps what is written to them."""
        storages = [each for each in storages_in(holder) if each in self._copies]
        try:
            self._restore(storages)
            yield
            self._save(storages)
        finally:
            for storage in storages:
                storage.resize_(0)

    def _host_like(self, piece: Tensor) -> Tensor:
        return torch.empty(len(piece), dtype=torch.uint8, pin_memory=self._is_pinned)

    def _save(self, storages: Iterable[UntypedStorage]) -> None:
        for storage in storages:
            for piece, copy in zip(_pieces(storage), self._copies[storage], strict=True):
                copy.copy_(piece)

    def _restore(self, storages: Iterable[UntypedStorage]) -> None:
        for storage in storages:
            storage.resize_(sum(map(len, self._copies[storage])))
            for piece, copy in zip(_pieces(storage), self._copies[storage], strict=True):
                piece.copy_(copy)


def storages_in(holder: object) -> set[UntypedStorage]:
    """Of the tensors that it reaches through containers and this package's objects."""
    storages, seen, unvisited = set[UntypedStorage](), set[int](), [holder]
    while unvisited:
        if id(item := unvisited.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            storages |= set() if item.is_mkldnn else {item.untyped_storage()}
        elif isinstance(item, list | tuple | dict) or type(item).__module__.startswith(PACKAGE):
            unvisited += gc.get_referents(item)
    return storages


def _pieces(storage: UntypedStorage) -> tuple[Tensor, ...]:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).split(PIECE_BYTES)
