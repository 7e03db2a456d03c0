"""Eviction as it is defined: quadratic, in float64, one head at a time."""

import torch

from sparsegen.runtime.config.options import Options

# Small enough that sequences of a hundred tokens evict many times.
EVICT = {"preset": "evict", "kv_budget": 48, "evict_window": 6, "evict_smoothing": 3}


def eviction_of(**changes):
    flags = {name: value for name, value in (EVICT | changes).items() if name != "preset"}
    return Options.resolve("evict", flags).eviction


def reference_scores(q, k, scale, eviction):
    """[Hkv, candidates], from the latest queries [W, Hq, D] and all keys [L, Hkv, D]."""
    group, reach, mix = q.shape[1] // k.shape[1], eviction.evict_smoothing // 2, eviction.evict_mix
    scores = []
    for head in range(k.shape[1]):
        keys = k[eviction.protected_tokens : len(k) - len(q), head].double().cpu()
        logits = q[:, head * group : (head + 1) * group].double().cpu() @ keys.T * scale
        pooled = logits.mean(1) if eviction.evict_pooling == "mean" else logits.amax(1)
        shares = pooled.softmax(1).mean(0)
        near = (shares[max(j - reach, 0) : j + reach + 1].max() for j in range(len(keys)))
        units = keys / (keys.norm(dim=1, keepdim=True) + 1e-8)
        redundancy = (units @ units.T).fill_diagonal_(0).mean(1).softmax(0)
        scores.append(mix * torch.stack(list(near)) - (1 - mix) * redundancy)
    return torch.stack(scores)


def reference_survivors(q, k, scale, eviction):
    """[Hkv, survivors], places in `k`, in order."""
    scores = reference_scores(q, k, scale, eviction)
    padded = torch.nn.functional.pad(scores, (eviction.protected_tokens, len(q)), value=torch.inf)
    return padded.argsort(descending=True, stable=True)[:, : eviction.survivors].sort().values
