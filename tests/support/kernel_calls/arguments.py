import torch

from sparsegen.kernels.layout import PagedKV, Queries


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def attention_arguments(heads, kv_heads, dim, value_dim, dtype):
    k = torch.zeros(4, kv_heads, 64, dim, dtype=dtype)
    v = k[..., :value_dim] if dim == 576 else k[..., :value_dim].clone()
    q, out = (torch.zeros(32, heads, width, dtype=dtype) for width in (dim, value_dim))
    return q, PagedKV(k, v, ints(4, 4)), Queries(*ints(4, 4), longest=8), out, 1.0


def as_fp8(kv):
    codes, scales = kv.k.byte(), kv.k[..., :1].float()
    return PagedKV(codes, codes.clone(), kv.table, scales, scales)
