"""The Triton sampler's races, with the same random numbers: a seed means one thing everywhere."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..layout import CHECKING_RACE, LEAST_LOGPROB, NO_TOKEN, SAMPLING_COLUMNS, Drafts, Draws

Floats = NDArray[np.float32]
Words = NDArray[np.integer]  # uint32, whose products wrap


class Shaping(NamedTuple):
    temperature: float
    top_p: float
    min_p: float
    top_k: int


def sample(logits: Tensor, draws: Draws) -> Tensor:
    rows = logits.float().cpu().numpy()
    tokens = rows.argmax(1).astype(np.int32)  # NaN counts as the highest
    is_finite = np.isfinite(rows[np.arange(len(rows)), tokens])
    tokens[~is_finite] = NO_TOKEN
    for row, (shaping, stream) in enumerate(_settings(draws)):
        if shaping.temperature > 0 and is_finite[row]:
            tokens[row] = _draw(rows[row], shaping, stream)
    return torch.from_numpy(tokens).to(logits.device)


def verify(logits: Tensor, draws: Draws, drafts: Drafts, tokens: Tensor) -> None:
    checks = zip(drafts.tokens.tolist(), drafts.slots.tolist(), _settings(draws), strict=True)
    for row, (draft, slot, (shaping, stream)) in enumerate(checks):
        if slot == 0 or shaping.temperature == 0 or tokens[row] == NO_TOKEN:
            continue
        pair = torch.stack([logits[row], drafts.logits[slot]]).float().cpu().numpy()
        if not np.isfinite(pair[1].max()):
            continue
        p, q = (_probabilities(side, shaping) for side in pair)
        odds = np.array([p[draft], max(q[draft] - p[draft], 0)], np.float32)
        is_kept = _race(odds, stream, CHECKING_RACE) == 0 and p[draft] > 0
        residual = _residual(p, q)
        is_kept |= not residual.any()
        tokens[row] = draft if is_kept else _pick(residual, stream, CHECKING_RACE + 1)


def _settings(draws: Draws) -> Iterator[tuple[Shaping, Words]]:
    words = torch.stack([draws.seeds_low, draws.seeds_high, draws.positions], 1)
    streams = words.cpu().numpy().view(np.uint32)[:, :, None]
    columns = (draws.temperatures, draws.top_ps, draws.min_ps, draws.top_ks)
    return zip(map(Shaping, *(column.tolist() for column in columns)), streams, strict=True)


def _padded(logits: Floats) -> Floats:
    return np.pad(logits, (0, -len(logits) % SAMPLING_COLUMNS), constant_values=-np.inf)


def _masses(logits: Floats, shaping: Shaping) -> Floats:
    temperature, _, min_p, top_k = shaping
    with np.errstate(over="ignore"):
        masses = np.exp((logits - logits.max()) / np.float32(max(temperature, 1e-30)))
    if min_p > 0:
        masses *= masses >= min_p
    if 0 < top_k < len(logits):  # np.partition is far slower where most logits are masked
        masses *= logits >= torch.from_numpy(logits).topk(top_k).values[-1].item()
    return masses


def _probabilities(logits: Floats, shaping: Shaping) -> Floats:
    masses, top_p = _masses(_padded(logits), shaping), shaping.top_p
    if top_p < 1:
        ordered = np.sort(masses)[::-1]
        running = ordered.cumsum(dtype=np.float64)
        masses *= masses >= ordered[running.searchsorted(top_p * running[-1])]
    return masses / masses.sum()


def _residual(p: Floats, q: Floats) -> Floats:
    return np.maximum(p - q, 0)


def _pick(masses: Floats, stream: Words, race: int) -> int:
    folded = masses.reshape(-1, SAMPLING_COLUMNS)
    column = _race(folded.sum(0), stream, race)
    return column + _race(folded[:, column], stream, race + 1) * SAMPLING_COLUMNS


def _draw(logits: Floats, shaping: Shaping, stream: Words) -> int:
    logits = _padded(logits)
    masses, top_p = _masses(logits, shaping), shaping.top_p
    nucleus, race = top_p * masses.sum(), 0
    while True:
        token = _pick(masses, stream, race)
        if top_p >= 1:
            return token
        masses *= logits > logits[token]
        likelier = masses.sum()
        if likelier < nucleus or likelier == 0:
            return token
        race += 2


def _race(masses: Floats, stream: Words, race: int) -> int:
    seed_low, seed_high, position = stream
    key = _scramble(_scramble(seed_low ^ _scramble(position)) + np.uint32(race))
    runners = np.arange(len(masses), dtype=np.uint32)
    bits = _scramble(_scramble(runners ^ key) + _scramble(seed_high ^ position))
    uniform = ((bits >> 9).astype(np.float32) + 0.5) / 2**23
    return int(np.argmax(masses / -np.log(uniform)))


def _scramble(x: Words) -> Words:
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def report_logprobs(logits: Tensor, tokens: Tensor, top: int, out: Tensor) -> None:
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    known = tokens.clamp(0, logits.shape[1] - 1)
    chosen = logprobs.gather(1, known.long()[:, None])[:, 0]
    out[:, 0] = torch.where(known == tokens, chosen, LEAST_LOGPROB)
    out[:, 1 : 1 + 2 * top : 2], out[:, 2 : 2 + 2 * top : 2] = logprobs.topk(top)
    out.clamp_(min=LEAST_LOGPROB)
