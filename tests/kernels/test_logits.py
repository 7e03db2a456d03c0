import pytest
import torch

from sparsegen.kernels import layout
from support.targets import on_both_backends

REQUEST_SLOTS, VOCABULARY = 4, 2501


@on_both_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_processing_follows_its_definition(target, dtype):
    in_prompt, ends, is_biased, is_banned = torch.rand(4, REQUEST_SLOTS, VOCABULARY) < 0.2
    counts = torch.randint(-6, 4, (REQUEST_SLOTS, VOCABULARY)).clamp(min=0)
    counts[1, -1] = 200_000
    slots = torch.randint(1, layout.BIAS_SLOTS, (REQUEST_SLOTS, VOCABULARY)) * is_biased
    biases, penalties = (
        torch.randn(REQUEST_SLOTS, layout.BIAS_SLOTS),
        torch.rand(REQUEST_SLOTS, 3) + 0.5,
    )
    biases[:, 0], is_banned[2] = 0, False
    marks = in_prompt * layout.IN_PROMPT + ends * layout.ENDS_ROW
    marks += (slots << layout.BIAS_SHIFT) + (counts << layout.COUNT_SHIFT)
    bits = torch.nn.functional.pad(~is_banned, (0, -VOCABULARY % 32), value=True)
    allowed = (bits.view(REQUEST_SLOTS, -1, 32) * 2 ** torch.arange(32)).sum(2)
    tables = (marks.int(), biases, penalties, torch.full((REQUEST_SLOTS,), 7).int(), allowed.int())
    request_slots, positions = [3, 0, 1, 2], [6, 6, 7, 6]

    logits = target.randn(4, VOCABULARY + 11, dtype=dtype)[:, :VOCABULARY]
    on_device = layout.ProcessorTables(*(table.to(target.device) for table in tables))
    actual = target.kernels.process_logits(
        logits, target.ints(request_slots), target.ints(positions), on_device
    )
    for row, x, request_slot, position in zip(
        actual, logits.float().cpu(), request_slots, positions, strict=True
    ):
        if request_slot:
            (repetition, presence, frequency), count = penalties[request_slot], counts[request_slot]
            x = x + biases[request_slot, slots[request_slot]]
            penalised = torch.minimum(x / repetition, x * repetition)
            if repetition < 1:
                penalised = torch.maximum(x / repetition, x * repetition)
            x = torch.where(in_prompt[request_slot] | (count > 0), penalised, x)
            x = x - presence * (count > 0) - frequency * count
            x[is_banned[request_slot] | (ends[request_slot] & (position < 7))] = -torch.inf
        torch.testing.assert_close(row.cpu(), x)
