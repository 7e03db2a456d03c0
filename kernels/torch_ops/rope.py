"""Everything between the QKV product and attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import fp8
from ..layout import Norm, PagedKV
from .layers import normalized


def rotate_and_cache(
    qkv: Tensor,
    kv: PagedKV,
    slots: Tensor,
    angles: Tensor | None,
    head_norms: tuple[Norm, Norm] | None,
    norms_values: bool = False,
) -> Tensor:
    kv_heads = kv.k.shape[1]
    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    if head_norms:
        q, k = normalized(q, head_norms[0]), normalized(k, head_norms[1])
        if norms_values:
            v = F.rms_norm(v, v.shape[2:], eps=head_norms[1].eps)
    if angles is not None:
        q, k = _rotated(q, angles), _rotated(k, angles)
    _store(k, kv.k, kv.k_scales, slots)
    _store(v, kv.v, kv.v_scales, slots)
    return q.contiguous()


def rotate_queries(q: Tensor, angles: Tensor, norm: Norm) -> Tensor:
    return _rotated(normalized(q, norm), angles)


def rotate_and_cache_row(
    q: Tensor, row: Tensor, norm: Norm, kv: PagedKV, slots: Tensor, angles: Tensor
) -> None:
    normed = len(norm.weight)
    k = torch.cat([normalized(row[:, :normed], norm), row[:, normed:]], 1)[:, None]
    for x in (q, k):
        rotated = x[..., -angles.shape[1] :]
        rotated.copy_(_rotated(rotated, angles))
    _store(k, kv.k, kv.k_scales, slots)


def _store(rows: Tensor, tensor: Tensor, scales: Tensor | None, slots: Tensor) -> None:
    pages, places = slots // tensor.shape[2], slots % tensor.shape[2]
    if scales is not None:
        rows, scales[pages, :, places] = fp8.quantize_rows(rows)
    tensor[pages, :, places] = rows


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, -1)
    half = cos.shape[-1]
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)
