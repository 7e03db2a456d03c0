import pytest
import torch

from sparsegen.kernels.layout import LEAST_LOGPROB
from support.targets import GPU, on_both_backends

pytestmark = on_both_backends


@pytest.mark.parametrize("dtype", [torch.float32, "half"])
@pytest.mark.parametrize("top", [0, 5, 20])
def test_reports_equal_a_log_softmax(target, dtype, top):
    dtype, size = target.half if dtype == "half" else dtype, 151_665 if target == GPU else 13_000
    logits = (4 * target.randn(6, size + 7, dtype=dtype))[:, :size]
    logits[1, 9::4096] = 30  # a run of ties in one column
    logits[2] = logits[2].round()  # and in many
    logits[3, 3:] = -torch.inf  # fewer tokens than were asked for
    logits[4] += 200
    tokens = target.ints([0, 9, size - 1, 7, size + 3, -1])
    out = torch.zeros(6, 41, device=target.device)
    target.kernels.report_logprobs(logits, tokens, top, out)

    expected = logits.double().log_softmax(1).clamp(min=LEAST_LOGPROB).float()
    chosen = [*expected[range(4), tokens[:4]].tolist(), LEAST_LOGPROB, LEAST_LOGPROB]
    assert out[:, 0].tolist() == pytest.approx(chosen, abs=1e-4)
    logprobs, ids = out[:, 1 : 1 + 2 * top : 2], out[:, 2 : 2 + 2 * top : 2].long()
    torch.testing.assert_close(logprobs, expected.topk(top).values, atol=1e-4, rtol=0)
    torch.testing.assert_close(logprobs, expected.gather(1, ids), atol=1e-4, rtol=0)
    assert [len(set(row)) for row in ids.tolist()] == [top] * 6
