"""Orders requests by the tree of their prompts' prefixes, and tells each what it shares.

Nothing is tokenised: a prompt's text, or its ids, is hashed at lengths that grow by a fifth each
time. Rows with an equal hash share that much. The hashes wait on disk and are taken one length at a
time, so memory holds a few numbers for each row.
"""

import struct
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from shutil import copyfileobj
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray

from ..config.settings import Sampling
from ..scheduler.sequence import MOST_CROWD, Outlook
from .preambles import Preamble, preamble_of
from .rows import Request

TOKEN_BYTES = 4  # of an id, and about that of a token's text
GROWTH = 2**0.25
LENGTHS = [round(128 * GROWTH**level) * TOKEN_BYTES for level in range(72)]
ENTRY = struct.Struct("<IIi")  # two checksums, which make one hash, and the row
ENTRIES = np.dtype([("hash", "<u8"), ("row", "<i4")])
SPOOLED_BYTES = 1 << 16
UNSET, MOST_ANSWER = -1, 1 << 30
# An iterator is ordered a window at a time. A window ends at whichever of these comes first.
WINDOW_ROWS, WINDOW_BYTES = 1024, 1 << 26


class PlannedRequest(Request, kw_only=True):
    outlook: Outlook


class Arrangement(NamedTuple):
    """What the index has found. Rows are counted in the order in which they were added."""

    places: NDArray[np.int32]  # rows that share a prefix are neighbours; others keep their order
    shared: NDArray[np.float32]
    crowds: NDArray[np.int16]
    groups: NDArray[np.int32]

    @property
    def order(self) -> NDArray[np.intp]:
        return self.places.argsort()

    def planned(self, row: int, request: Request, first_row: int = 0) -> PlannedRequest:
        """first_row: keeps the groups of different indexes apart"""
        group = first_row + int(self.groups[row])
        outlook = Outlook(float(self.shared[row]), int(self.crowds[row]), group)
        return PlannedRequest(**asdict(request), outlook=outlook)


class PrefixIndex:
    """It sees unchecked requests, and what it finds depends on nothing else."""

    def __init__(self) -> None:
        self._files = ExitStack()
        self._levels: list[IO[bytes]] = []
        self._sizes = array("f")  # of the prompts, in bytes
        self._answers, self._samples = array("i"), array("h")  # max_tokens and n, or UNSET
        self.bytes = 0

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, request: Request | None, preamble: Preamble | None = None) -> None:
        """None stands for a row that will not run."""
        choices, text = preamble or (b"", b"")
        prompt = memoryview(text + _prompt_bytes(request) if request else b"")
        adapter = ascii(request and request.lora_name).encode()  # each has a cache of its own
        crc, adler, done, row = zlib.crc32(adapter + choices), 1, 0, len(self)
        for level, length in enumerate(LENGTHS):
            if length > len(prompt):
                break
            piece, done = prompt[done:length], length
            crc, adler = zlib.crc32(piece, crc), zlib.adler32(piece, adler)
            if level == len(self._levels):
                self._add_level()
            self._levels[level].write(ENTRY.pack(crc, adler, row))
        self.bytes += len(prompt)
        self._sizes.append(len(prompt))
        self._answers.append(_own(request.max_tokens, MOST_ANSWER) if request else 0)
        self._samples.append(_own(request.n, MOST_CROWD) if request else 0)

    def add_all(self, other: "PrefixIndex") -> None:
        """To an empty index, the rows of another."""
        for level in other._levels:
            level.seek(0)
            copyfileobj(level, self._add_level())
        self._sizes, self._answers = other._sizes[:], other._answers[:]
        self._samples, self.bytes = other._samples[:], other.bytes

    def close(self) -> None:
        self._files.close()

    def finish(self, sampling: Sampling, context: int) -> Arrangement:
        """sampling: the job's; context: the model's own limit"""
        crowds = self._crowds(sampling, context)
        del self._answers, self._samples
        sizes, rows = np.frombuffer(self._sizes, np.float32), len(self)
        places, groups = np.arange(rows, dtype=np.int32), np.arange(rows, dtype=np.int32)
        saved, counted = np.zeros(rows, np.float32), np.float32(0)
        with self._files:
            for length, file in zip(LENGTHS, self._levels, strict=False):
                members, firsts = _sharers(file)
                if not len(members):
                    break  # longer prefixes are not shared either
                counts = np.diff(firsts, append=len(members)).astype(np.int32)
                # The true prefix ends between this length and the next.
                likely = np.float32(length * GROWTH**0.5)
                gained = (np.minimum(sizes[members], likely) - counted).clip(min=0)
                saved[members] += gained * (1 - 1 / counts).astype(np.float32).repeat(counts)
                is_most = (counted < sizes[members] / 2) & (sizes[members] / 2 <= likely)
                groups[members[is_most]] = members[firsts].repeat(counts)[is_most]
                del gained, is_most  # here and below, to keep the peak of memory low
                places, counted = _gathered(places, members, firsts, counts), likely
                del members, firsts, counts
        saved /= sizes.clip(min=1)
        return Arrangement(places, saved, crowds, groups)

    def _add_level(self) -> IO[bytes]:
        self._levels.append(self._files.enter_context(SpooledTemporaryFile(SPOOLED_BYTES)))  # noqa: SIM115
        return self._levels[-1]

    def _crowds(self, sampling: Sampling, context: int) -> NDArray[np.int16]:
        """A row runs beside the samples that are at least half as long."""
        answers, samples = np.array(self._answers), np.array(self._samples)
        answers[answers == UNSET] = _own(sampling.max_tokens, MOST_ANSWER)
        samples[samples == UNSET] = _own(sampling.n, MOST_CROWD)
        reaches = np.array(self._sizes) // TOKEN_BYTES + answers.astype(np.float32)
        reaches = reaches.clip(max=context) * (samples > 0)
        furthest = reaches.argsort()[-MOST_CROWD:]
        longest = reaches[furthest].repeat(samples[furthest])[-MOST_CROWD:]
        return (len(longest) - longest.searchsorted(reaches / 2)).clip(min=1).astype(np.int16)


def in_windows(
    requests: Iterable[Request], sampling: Sampling, context: int, reorders: bool
) -> Iterator[PlannedRequest]:
    """For requests that cannot be read twice."""
    unread, first_row = iter(requests), 0
    while True:
        index, window = PrefixIndex(), []
        for request in unread:
            index.add(request, preamble_of(request))
            window.append(request)
            if len(index) == WINDOW_ROWS or index.bytes >= WINDOW_BYTES:
                break
        if not window:
            return
        found = index.finish(sampling, context)
        for row in found.order.tolist() if reorders else range(len(window)):
            yield found.planned(row, window[row], first_row)
        first_row += len(window)


def _own(setting: object, most: int) -> int:
    return min(max(setting, 0), most) if isinstance(setting, int) else UNSET


def _prompt_bytes(request: Request) -> bytes:
    try:
        if request.prompt_token_ids:
            return array("i", request.prompt_token_ids).tobytes()
        return request.prompt.encode() if request.prompt else msgspec.json.encode(request.messages)
    except Exception:  # checking the request will say what is wrong with it
        return b""


def _sharers(file: IO[bytes]) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """The rows whose hash is another's too, by hash and then by row, and where each hash begins."""
    file.seek(0)
    entries = np.frombuffer(file.read(), ENTRIES)
    hashes, rows = entries["hash"].copy(), entries["row"].copy()
    del entries
    rows = rows[hashes.argsort(kind="stable")]
    hashes.sort()
    is_repeat = np.append(False, hashes[1:] == hashes[:-1])
    is_shared = is_repeat | np.roll(is_repeat, -1)
    return rows[is_shared], np.flatnonzero(~is_repeat[is_shared])


def _gathered(
    places: NDArray[np.int32],
    members: NDArray[np.int32],
    firsts: NDArray[np.intp],
    counts: NDArray[np.int32],
) -> NDArray[np.int32]:
    """Each row's place, once every group has moved up behind its first member."""
    keys = places.astype(np.int64)
    keys[members] = np.minimum.reduceat(places[members], firsts).repeat(counts)
    keys <<= 32
    keys |= places
    order, moved = keys.argsort(), np.empty_like(places)
    del keys
    moved[order] = np.arange(len(places), dtype=np.int32)
    return moved
