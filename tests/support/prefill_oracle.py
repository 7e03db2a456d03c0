"""Sparse prefill of one row, written plainly from docs/sparse-prefill.md.

It shares no code with the product. The layers are transformers', and only attention is here.
"""

import math

import torch
import transformers


def kept_blocks(q, keys, share, is_density=False, cap=None):
    """[blocks] bool, for one head's scaled queries [128, D] and keys [T, D] up to theirs."""
    mass = 0
    for query in range(15, 128, 16):
        logits = keys @ q[query]
        logits = cap * (logits / cap).tanh() if cap else logits
        logits[len(keys) - 127 + query :] = -math.inf
        mass += logits.softmax(0).view(-1, 64).sum(1) / 8
    mass = mass.tolist()
    blocks = range(len(mass))
    kept = {0, *blocks[-4:]}
    held = sum(mass[block] for block in kept)
    for block in sorted(set(blocks) - kept, key=lambda block: -mass[block]):
        if (len(kept) / len(blocks) if is_density else held) < share:
            kept.add(block)
            held += mass[block]
    return torch.tensor([block in kept for block in blocks], device=q.device)


class PrefillOracle:
    def __init__(self, folder, share):
        self._share = share
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="prefill_oracle"
        )
        self.read_fractions = {}  # by full layer

    @torch.no_grad()
    def logits(self, prompt, output):
        """[len(output), V], that each token of the output was drawn from."""
        self._prompt = len(prompt)
        tokens = torch.tensor([prompt + output[:-1]])
        return self._model(tokens, use_cache=False, oracle=self).logits[0, len(prompt) - 1 :]

    def attend(self, layer, q, k, v, window, cap, sinks):
        """[H, T, Dv], from scaled queries [H, T, D], and keys and values for each head."""
        ages = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
        causal = (ages >= 0) & (ages < (window or math.inf))
        visible = causal.repeat(len(q), 1, 1)
        if not window:
            for head in range(len(q)):
                for end in range(128, self._prompt - 127, 128):
                    rows = slice(end - 128, end)
                    kept = kept_blocks(q[head, rows], k[head, :end], self._share, cap=cap)
                    visible[head, rows, :end] &= kept.repeat_interleave(64)
            read, every = visible[:, : self._prompt].sum(), causal[: self._prompt].sum() * len(q)
            self.read_fractions[layer] = float(read / every)
        logits = q @ k.mT
        logits = (cap * (logits / cap).tanh() if cap else logits).masked_fill(~visible, -math.inf)
        if sinks is not None:
            logits = torch.cat([logits, sinks[:, None, None].expand(-1, q.shape[1], 1)], 2)
        return logits.softmax(2)[..., : k.shape[1]] @ v


def _attention(module, q, k, v, mask, *, oracle, scaling, **options):
    k, v = (x[0].repeat_interleave(q.shape[1] // x.shape[1], 0) for x in (k, v))
    softmax = (options.get(name) for name in ("sliding_window", "softcap", "s_aux"))
    return oracle.attend(module.layer_idx, q[0] * scaling, k, v, *softmax).transpose(0, 1)[
        None
    ], None


transformers.AttentionInterface.register("prefill_oracle", _attention)
