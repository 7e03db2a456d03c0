"""PyTorch twins of the Triton kernels, with the same contracts. They are the CPU path."""

from .attention import decode, extend, prefill, short_pass, sparse_decode
from .blocks import score_blocks, summarize_blocks, top_blocks
from .codes import encode_keys, score_codes
from .layers import (
    activate,
    activated_linear,
    add_norm,
    linear,
    linear_in_parts,
    prepare_linear,
    rotate_and_cache,
)
from .sampling import sample, verify
from .steering import steer

__all__ = [
    "activate",
    "activated_linear",
    "add_norm",
    "decode",
    "encode_keys",
    "extend",
    "linear",
    "linear_in_parts",
    "prefill",
    "prepare_linear",
    "rotate_and_cache",
    "sample",
    "score_blocks",
    "score_codes",
    "short_pass",
    "sparse_decode",
    "steer",
    "summarize_blocks",
    "top_blocks",
    "verify",
]
