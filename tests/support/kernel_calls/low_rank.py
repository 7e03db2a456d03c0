import torch

from sparsegen.kernels import triton_ops as ops
from sparsegen.kernels.layout import LowRank

from .arguments import ints


def call_low_rank():
    y, x = (torch.zeros(8, width, dtype=torch.bfloat16) for width in (2 * 8320, 2048))
    stack = LowRank(x.new_zeros(2, 2 * 64, 2048), x.new_zeros(2, 64, 2 * 8320))
    ops.add_low_rank(y, x, stack, ints(8), "silu", gated=True)
