import torch

from sparsegen.kernels import triton_ops as ops
from sparsegen.kernels.layout import Drafts, Draws, ProcessorTables

from .arguments import ints


def call_sampling():
    half = torch.bfloat16
    logits, draws = torch.zeros(4, 151_936, dtype=half), Draws(*torch.zeros(3, 4), *ints(4, 4))
    ops.verify(logits, draws, Drafts(ints(4), ints(4), logits), ops.sample(logits, draws))
    ops.report_logprobs(logits, ints(4), 5, torch.zeros(4, 41))
    ops.process_logits(
        logits, *ints(2, 4), ProcessorTables(ints(4), *torch.zeros(2, 4), *ints(2, 4))
    )
