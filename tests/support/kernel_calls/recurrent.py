import torch

from sparsegen.kernels import triton_ops as ops
from sparsegen.kernels.delta_layout import DeltaInputs, DeltaSizes, DeltaWeights, States, StateSpans
from sparsegen.kernels.layout import Norm

from .arguments import ints

QWEN3_5_9B = DeltaSizes(16, 32, 128, 128, 4)


def call_recurrent(sizes=QWEN3_5_9B, dtype=torch.bfloat16):
    heads, dim = sizes.value_heads, sizes.value_dim
    widths = sizes.channels, heads * dim, 2 * heads
    qkv, z, ba = torch.zeros(32, sum(widths), dtype=dtype).split(widths, 1)
    floats, out = torch.zeros(dim), torch.zeros(32, heads, dim, dtype=dtype)
    weights = DeltaWeights(sizes, qkv, floats, floats, Norm(floats, None, 1e-6))
    states = States(floats, ints(4, heads + sizes.key_heads).long())
    for kernel in (ops.delta_step, ops.delta_extend):
        kernel(DeltaInputs(qkv, ba, z), weights, states, StateSpans(ints(4, 4), ints(4, 2)), out)
    ops.gate_heads(out.flatten(1), z)
