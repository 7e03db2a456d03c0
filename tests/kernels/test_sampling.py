import pytest
import torch

from sparsegen.kernels.layout import NO_TOKEN, Drafts, Draws
from support.targets import GPU, TWINS, on_both_backends, on_devices, on_triton

VOCABULARY = 20_001


def draws_for(
    target, count, temperature=1.0, top_p=1.0, top_k=0, min_p=0.0, seeds=None, positions=None
):
    rows = torch.arange(count)
    floats = (torch.full((count,), x, device=target.device) for x in (temperature, top_p, min_p))
    seeds = rows if seeds is None else seeds
    positions = rows * 0 + 7 if positions is None else positions
    ints = (target.ints(x) for x in (rows * 0 + top_k, seeds, -seeds // 3, positions))
    return Draws(*floats, *ints)


def sample(target, logits, *settings, **named):
    draws = draws_for(target, len(logits), *settings, **named)
    return target.kernels.sample(logits.to(target.device), draws).cpu()


def draft_and_verify(target, logits, draft_logits, *settings):
    """The drafts, and the tokens that come of them. Row 0 has slot 0, which means no draft."""
    logits, draft_logits = logits.to(target.device), draft_logits.to(target.device)
    draws, kernels = draws_for(target, len(logits), *settings), target.kernels
    drafts, tokens = kernels.sample(draft_logits, draws), kernels.sample(logits, draws)
    kernels.verify(
        logits, draws, Drafts(drafts, target.ints(range(len(logits))), draft_logits), tokens
    )
    return drafts.cpu(), tokens.cpu()


def exact_distribution(logits, temperature, top_p, top_k, min_p=0):
    ordered, order = (logits.double() / temperature).sort(descending=True)
    probabilities = ordered[: top_k or None].softmax(0)
    probabilities *= probabilities >= min_p * probabilities[0]
    probabilities /= probabilities.sum()
    probabilities *= probabilities.cumsum(0) - probabilities < top_p
    return torch.zeros_like(ordered).scatter(0, order[: top_k or None], probabilities)


def assert_follows(tokens, exact):
    expected = exact / exact.sum() * len(tokens)
    is_likely = expected > 1e-3
    expected, seen = expected[is_likely], tokens.bincount(minlength=VOCABULARY)[is_likely]
    assert seen.sum() == len(tokens)
    assert ((seen - expected) ** 2 / expected).sum() < 24.3  # 0.1% at 7 degrees of freedom


@on_devices
@pytest.mark.parametrize("varied", ["seeds", "positions"])
@pytest.mark.parametrize(
    "settings", [(1.0, 1.0, 0), (0.6, 0.8, 0), (1.5, 1.0, 4), (2.0, 0.7, 6), (0.8, 0.9, 0, 0.25)]
)
def test_tokens_follow_the_exact_distribution(target, settings, varied):
    draws = 2000
    logits = torch.full((VOCABULARY,), -40.0)
    likely = [3, 8195, 16387, 4, 20_000, 900, 9000, 12_345]  # the first three share a column
    logits[likely] = torch.tensor([2.0, 1.7, 0.3, 1.1, 1.5, 0.0, 0.8, -0.4])
    stream = {"seeds": torch.ones(draws, dtype=torch.int32), varied: torch.arange(draws)}
    tokens = sample(target, logits.expand(draws, -1).contiguous(), *settings, **stream)
    assert_follows(tokens, exact_distribution(logits, *settings))


@on_triton
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "settings",
    [
        (0.0, 1.0, 0),
        (1.0, 1.0, 0),
        (0.6, 0.3, 0),
        (2.0, 0.9, 20),
        (9.0, 1.0, 15_000),
        (3.0, 0.9, 0, 0.3),
    ],
)
def test_both_backends_draw_the_same_tokens(target, settings, dtype):
    logits = (3 * torch.randn(64 if target == GPU else 4, VOCABULARY + 7)).to(dtype)
    logits[0, ::2] = -torch.inf
    logits = logits.to(target.device)[:, :VOCABULARY]
    assert torch.equal(sample(target, logits, *settings), sample(TWINS, logits, *settings))


@on_both_backends
@pytest.mark.parametrize(
    "settings",
    [
        (0.0, 1.0, 0),
        (1e-38, 1.0, 0),
        (1.0, 1e-9, 0),
        (1.0, 0.0, 0),
        (5.0, 1.0, 1),
        (5.0, 1.0, 0, 1.0),
        (1e-38, 1.0, 0, 0.5),
    ],
)
def test_extreme_settings_are_greedy(target, settings):
    logits = 30 * torch.randn(3, VOCABULARY)
    assert torch.equal(sample(target, logits, *settings), logits.argmax(1).int())


@on_triton
@pytest.mark.parametrize(
    "settings", [(0.0, 1.0, 0), (1.0, 1.0, 0), (0.6, 0.9, 0), (2.0, 0.8, 20, 0.3)]
)
def test_both_backends_reach_the_same_verdicts(target, settings):
    logits = 3 * torch.randn(64 if target == GPU else 6, VOCABULARY)
    draft_logits = logits + torch.randn_like(logits)
    draft_logits[1] = logits[1]
    draft_logits[2] = -logits[2]
    draft_logits[3] = torch.nan
    drafts, tokens = draft_and_verify(target, logits, draft_logits, *settings)
    assert torch.equal(tokens, draft_and_verify(TWINS, logits, draft_logits, *settings)[1])
    assert tokens[1] == drafts[1] and tokens[2] != drafts[2]
    assert torch.equal(tokens[[0, 3]], sample(target, logits, *settings)[[0, 3]])


@on_devices
def test_checked_drafts_follow_the_dense_nucleus(target):
    draws, settings, likely = 2000, (0.8, 0.85, 0), [3, 8195, 4, 20_000, 900, 9000]
    logits, draft_logits = torch.full((2, draws, VOCABULARY), -40.0)
    logits[:, likely] = torch.tensor([2.0, 1.7, 1.1, 1.5, 0.0, 0.8])
    draft_logits[:, likely] = torch.tensor([0.9, 2.2, 1.1, 0.0, 1.5, 0.2])
    _, tokens = draft_and_verify(target, logits, draft_logits, *settings)
    assert_follows(tokens, exact_distribution(logits[0], *settings))


@on_both_backends
def test_top_k_above_the_possible_tokens(target):
    logits = torch.full((4, VOCABULARY), -torch.inf)
    logits[:, 5:7] = torch.tensor([0.0, -0.1])
    assert set(sample(target, logits, top_k=50).tolist()) <= {5, 6}


@on_both_backends
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_broken_logits_give_no_token(target, temperature):
    logits = torch.zeros(4, VOCABULARY)
    logits[0, 9000], logits[1, 3], logits[2], logits[3, 17] = torch.nan, torch.inf, -torch.inf, 99
    assert sample(target, logits, temperature, 0.9).tolist() == [NO_TOKEN] * 3 + [17]
