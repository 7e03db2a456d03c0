"""The Triton sampler's races, with the same random numbers: a seed means one thing everywhere."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..layout import NO_TOKEN, SAMPLING_COLUMNS, Draws

Floats = NDArray[np.float32]
Words = NDArray[np.integer]  # uint32, whose products wrap


def sample(logits: Tensor, draws: Draws) -> Tensor:
    rows = logits.float().cpu().numpy()
    tokens = rows.argmax(1).astype(np.int32)  # NaN counts as the highest
    is_finite = np.isfinite(rows[np.arange(len(rows)), tokens])
    tokens[~is_finite] = NO_TOKEN
    words = torch.stack([draws.seeds_low, draws.seeds_high, draws.positions], 1)
    streams = words.cpu().numpy().view(np.uint32)[:, :, None]
    settings = zip(
        draws.temperatures.tolist(), draws.top_ps.tolist(), draws.top_ks.tolist(), strict=True
    )
    for row, (temperature, top_p, top_k) in enumerate(settings):
        if temperature > 0 and is_finite[row]:
            tokens[row] = _draw(rows[row], temperature, top_p, top_k, streams[row])
    return torch.from_numpy(tokens).to(logits.device)


def _draw(logits: Floats, temperature: float, top_p: float, top_k: int, stream: Words) -> int:
    logits = np.pad(logits, (0, -len(logits) % SAMPLING_COLUMNS), constant_values=-np.inf)
    with np.errstate(over="ignore"):
        masses = np.exp((logits - logits.max()) / np.float32(max(temperature, 1e-30)))
    if 0 < top_k < len(logits):
        masses *= logits >= np.partition(logits, -top_k)[-top_k]
    folded = masses.reshape(-1, SAMPLING_COLUMNS)
    nucleus, race = top_p * masses.sum(), 0
    while True:
        column = _race(folded.sum(0), stream, race)
        token = column + _race(folded[:, column], stream, race + 1) * SAMPLING_COLUMNS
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
