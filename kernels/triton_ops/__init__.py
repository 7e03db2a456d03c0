"""Triton kernels. No wrapper waits on the device, so each can be captured in a CUDA graph."""

from .blocks import score_blocks, summarize_blocks, top_blocks
from .codes import encode_keys, score_codes
from .decode import decode, sparse_decode
from .extend import extend, prefill, short_pass
from .linear import activated_linear, linear, linear_in_parts, prepare_linear
from .pointwise import activate, add_norm
from .rope import rotate_and_cache
from .sampling import sample
from .steering import steer
from .verification import verify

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
