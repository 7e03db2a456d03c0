import torch

from sparsegen.kernels import triton_ops as ops
from sparsegen.kernels.layout import Mask, PrefixWork

from .arguments import as_fp8, attention_arguments, ints


def share(q, kv, queries, out, scale):
    work = PrefixWork(ints(1), ints(4, 6), *ints(4, 32), parts=32)
    ops.add_prefixes(q, kv, work, out, q[..., 0].float(), scale)


def call_attention():
    for shape in [(28, 4, 128, 128, torch.bfloat16), (4, 4, 13, 13, torch.float16)]:
        ops.decode(*attention_arguments(*shape))
        ops.extend(*attention_arguments(*shape))
    ops.decode(*attention_arguments(16, 1, 576, 512, torch.bfloat16))
    gemma = attention_arguments(16, 8, 256, 256, torch.bfloat16)
    ops.decode(*gemma, window=1024, cap=50.0, sinks=torch.zeros(16))
    ops.extend(*gemma, cap=50.0, sinks=torch.zeros(16))
    share(*attention_arguments(28, 4, 128, 128, torch.bfloat16))


def slow_attention():
    for shape in [(128, 1, 576, 512, torch.bfloat16), (4, 2, 128, 128, torch.float32)]:
        ops.decode(*attention_arguments(*shape))
        ops.extend(*attention_arguments(*shape))
    ops.extend(*attention_arguments(16, 2, 512, 512, torch.bfloat16))
    share(*attention_arguments(16, 1, 576, 512, torch.bfloat16))
    ops.extend(*attention_arguments(8, 8, 192, 128, torch.bfloat16))
    q, kv, queries, _, scale = attention_arguments(128, 1, 576, 512, torch.bfloat16)
    ops.attend_in_part(q, kv, queries, scale, causal=False)


def call_masked_and_short():
    arguments = attention_arguments(28, 4, 128, 128, torch.bfloat16)
    ops.extend(*arguments, window=9, mask=Mask(ints(9).bool(), ints(4).long()))
    ops.short_pass(*arguments)


def call_fp8_attention():
    q, kv, queries, out, scale = attention_arguments(28, 4, 128, 128, torch.bfloat16)
    for attend in (ops.decode, ops.short_pass, share):
        attend(q, as_fp8(kv), queries, out, scale)
