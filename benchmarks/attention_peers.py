"""Our attention kernels beside FlashInfer's and cuDNN's, on the same data, in one run.

Needs a GPU, and `pip install flashinfer-python==0.6.7`.
"""

from collections.abc import Callable
from functools import partial

import flashinfer
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sparsegen.kernels.backend import Kernels
from sparsegen.runtime.bench.kernel_times.grouped import DECODE_SIZES, DIM, GROUPED, HEADS, KV_HEADS
from sparsegen.runtime.bench.kernel_times.problems import PAGE, Problem, Rig
from sparsegen.runtime.bench.timing import seconds_per_call

DEVICE = torch.device("cuda")
RIG = Rig(Kernels("triton"), DEVICE)
Call = Callable[[], Tensor]


def ours(problem: Problem, attention: Callable[..., None]) -> Call:
    attend = problem.call(attention)
    return lambda: attend() or problem.out


def flashinfer_decode(problem: Problem, page_size: int) -> Call:
    rows, pieces = len(problem.q), PAGE // page_size
    k, v = (
        tensor.unflatten(2, (pieces, page_size)).transpose(1, 2).flatten(0, 1).contiguous()
        for tensor in (problem.kv.k, problem.kv.v)
    )
    count = partial(torch.arange, dtype=torch.int32, device=DEVICE)
    pages = (problem.kv.table[..., None] * pieces + count(pieces)).flatten(1)
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device=DEVICE)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace, "HND", use_tensor_cores=True, backend="fa2"
    )
    starts, last_page_lengths = count(rows + 1) * pages.shape[1], count(rows) * 0 + page_size
    sizes = HEADS, KV_HEADS, DIM, page_size
    wrapper.plan(starts, pages.flatten(), last_page_lengths, *sizes, q_data_type=k.dtype)
    return partial(wrapper.run, problem.q, (k, v))


def cudnn(problem: Problem) -> Call:
    """On a contiguous copy of the cache, which is not timed."""
    kv, rows = problem.kv, len(problem.queries)
    k, v = (tensor[kv.table].transpose(1, 2).flatten(2, 3) for tensor in (kv.k, kv.v))
    q = problem.q.unflatten(0, (rows, -1)).transpose(1, 2)

    def attend() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)

    return attend


def compare(title: str, problem: Problem, calls: dict[str, Call]) -> None:
    """Rounds take turns, so that no kernel has the cooler card."""
    expected = calls["sparsegen"]().clone()
    for call in calls.values():
        torch.testing.assert_close(call(), expected, atol=2e-2, rtol=2e-2)
    rounds = [[seconds_per_call([call], DEVICE) for call in calls.values()] for _ in range(3)]
    times = zip(calls, torch.tensor(rounds).median(0).values.tolist(), strict=True)
    size = f"{len(problem.queries)} x {int(problem.queries.kv_lens[0]):,}"
    print(f"{title} {size}:", ", ".join(f"{name} {seconds * 1e6:,.1f}" for name, seconds in times))


def main() -> None:
    kernels = Kernels("triton")
    print(f"{torch.cuda.get_device_name()}, FlashInfer {flashinfer.__version__}; microseconds")
    for rows, length in DECODE_SIZES["cuda"]:
        problem = RIG.problem(GROUPED, rows, length)
        peers = {f"FlashInfer (pages of {n})": flashinfer_decode(problem, n) for n in (16, PAGE)}
        calls = {"sparsegen": ours(problem, kernels.decode), **peers, "cuDNN": cudnn(problem)}
        compare("decode", problem, calls)
    problem = RIG.problem(GROUPED, 1, 16_384, 16_384)
    compare(
        "prefill", problem, {"sparsegen": ours(problem, kernels.extend), "cuDNN": cudnn(problem)}
    )


if __name__ == "__main__":
    main()
