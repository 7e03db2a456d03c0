"""How far an arm's predictions are from dense decoding's, when both are fed the same tokens.

Dense decoding's final states wait on disk, and logits are made from states a few rows at a time.
So memory holds a few numbers for each token, whatever the vocabulary. Another checkpoint has an
output head of its own and is never loaded beside the reference, so for one the logits wait instead.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..engine.core import Engine
from ..engine.instruments import Instruments, Script
from ..errors import SetupError
from ..requests.failures import non_finite_logits
from .report import Positions

CHUNK_TOKENS = 64
FIRST_POSITIONS = 16


class Fidelity(NamedTuple):
    """For each row, a value for each fed token."""

    kl: list[NDArray[np.float32]]  # KL(dense ‖ arm) in nats, at temperature 1
    agrees: list[NDArray[np.float32]]  # 1 where the likeliest tokens are the same

    def by_position(self) -> list[Positions]:
        """Over ranges that double in length."""
        ranges, start, longest = [], 0, max(map(len, self.kl))
        while start < longest:
            end = min(max(2 * start, FIRST_POSITIONS), longest)
            kl, agrees = (np.concatenate([row[start:end] for row in rows]) for rows in self)
            ranges.append(Positions(start + 1, end, len(kl), mean(kl), mean(agrees)))
            start = end
        return ranges


def mean(values: NDArray[np.float32]) -> float:
    return float(values.mean(dtype=np.float64))


class DenseStates:
    def __init__(
        self, dense: Engine, scripts: list[Script], spool: BinaryIO, as_logits: bool = False
    ) -> None:
        """as_logits: needed if an arm will have another output head"""
        self._scripts, self._spool, self._as_logits = scripts, spool, as_logits
        self._ends = np.cumsum([len(script.fed) for script in scripts])
        self._offsets = np.empty(self._ends[-1], np.int64)  # in the spool
        instruments = Instruments(dense)
        for places, states in _chunks(instruments.forced_states(scripts)):
            self._write(places, instruments.logits(states)[0] if as_logits else states)

    def against_itself(self) -> Fidelity:
        zeros = np.zeros(len(self._offsets), np.float32)
        return self._by_row(zeros, zeros + 1)

    def against(self, engine: Engine) -> Fidelity:
        kl, agrees = np.empty((2, len(self._offsets)), np.float32)
        instruments = Instruments(engine)
        for places, states in _chunks(instruments.forced_states(self._scripts)):
            dense = self._read(places)
            if self._as_logits:
                [logits] = instruments.logits(states)
                dense = dense.to(logits.device)
            else:
                dense, logits = instruments.logits(dense, states)
            kl[places], agrees[places] = _divergence(dense, logits)
        if not np.isfinite(kl).all():
            raise SetupError(non_finite_logits(engine.model.dtype))
        return self._by_row(kl, agrees)

    def _write(self, places: list[int], rows: Tensor) -> None:
        """rows: [n, hidden] or [n, V]"""
        rows = rows.cpu().contiguous()
        self._width, self._dtype = rows.shape[1], rows.dtype
        self._offsets[places] = self._spool.tell() + rows[0].nbytes * np.arange(len(places))
        try:
            self._spool.write(rows.view(torch.uint8).numpy().data)
            self._spool.flush()
        except OSError as error:
            with suppress(OSError):
                self._spool.close()  # or closing it later would fail again, and hide this
            raise SetupError(
                f"dense decoding's predictions take {len(self._offsets) * rows[0].nbytes / 1e9:.2g}"
                f" GB in a temporary file, which failed: {error}; set TMPDIR, or lower --limit"
            ) from None

    def _read(self, places: list[int]) -> Tensor:
        rows = torch.empty(len(places), self._width, dtype=self._dtype)
        for offset, row in zip(self._offsets[places], rows.view(torch.uint8), strict=True):
            self._spool.seek(offset)
            row.numpy()[:] = np.frombuffer(self._spool.read(len(row)), np.uint8)
        return rows

    def _by_row(self, kl: NDArray[np.float32], agrees: NDArray[np.float32]) -> Fidelity:
        return Fidelity(np.split(kl, self._ends[:-1]), np.split(agrees, self._ends[:-1]))


def _chunks(steps: Iterable[tuple[list[int], Tensor]]) -> Iterator[tuple[list[int], Tensor]]:
    """Small steps are joined, since every chunk reads the output head."""
    places, states = [], []
    for step_places, step_states in steps:
        places += step_places
        states += step_states.unbind()
        while len(places) >= CHUNK_TOKENS:
            yield places[:CHUNK_TOKENS], torch.stack(states[:CHUNK_TOKENS])
            del places[:CHUNK_TOKENS], states[:CHUNK_TOKENS]
    if places:
        yield places, torch.stack(states)


@torch.inference_mode()
def _divergence(dense: Tensor, other: Tensor) -> tuple[list[float], list[bool]]:
    """From logits [n, V]. Float64, or rounding would hide the noise floor of float32."""
    log_p, log_q = (logits.double().log_softmax(-1) for logits in (dense, other))
    kl = (log_p.exp() * (log_p - log_q)).sum(-1).clamp(min=0)
    return kl.tolist(), (log_p.argmax(-1) == log_q.argmax(-1)).tolist()
