import torch

from sparsegen.kernels import triton_ops as ops
from sparsegen.kernels.layout import Norm

from .arguments import as_fp8, attention_arguments, ints


def call_rope():
    q, kv, *_ = attention_arguments(28, 4, 128, 128, torch.bfloat16)
    norm = Norm(q[0, 0], None, 1e-6)
    ops.rotate_and_cache(q, kv, ints(32), torch.zeros(32, 128), (norm, norm))
    q, kv, _, out, _ = attention_arguments(16, 1, 576, 512, torch.bfloat16)
    norm, angles = Norm(out[0, 0], None, 1e-6), torch.zeros(32, 64)
    ops.rotate_and_cache_row(q, q[:, 0], norm, kv, ints(32), angles)


def call_gemma4_rope():
    q, kv, *_ = attention_arguments(20, 2, 512, 512, torch.bfloat16)
    norm, angles = Norm(q[0, 0], None, 1e-6), torch.zeros(32, 128)
    ops.rotate_and_cache(q, kv, ints(32), angles, (norm, norm), norms_values=True)
    ops.rotate_queries(q, angles, norm)


def call_fp8_rope():
    q, kv, *_ = attention_arguments(28, 4, 128, 128, torch.bfloat16)
    ops.rotate_and_cache(q, as_fp8(kv), ints(32), torch.zeros(32, 128), None)
