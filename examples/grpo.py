"""A short GRPO loop (Shao et al., 2024): the engine draws the rollouts, and transformers learns.

    python examples/grpo.py HuggingFaceTB/SmolLM2-135M-Instruct --steps 10

The toy task rewards answers that are made of digits. See docs/training.md.
"""

import argparse
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from sparsegen.runtime import Engine

PROMPTS = ["My favourite number is", "The year was", "The answer is", "Count with me:"]
GROUP, MAX_TOKENS = 8, 12
MOST_WEIGHT = 2.0  # of a token that the engine found less likely than the trainer does
# With nothing scaled or cut, the returned logprobs are those that the tokens were drawn by.
ON_POLICY = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


class Report(NamedTuple):
    reward: float  # the mean of the step's rollouts
    logprob_gap: float  # the largest between engine and trainer, on any of their tokens


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(len(text), 1)


def token_logprobs(policy: Any, prompt: list[int], answers: list[list[int]]) -> list[Tensor]:
    """For each answer, [its tokens]. The padding comes last, so no real token attends to it."""
    longest = max(map(len, answers))
    rows = [prompt + answer + [0] * (longest - len(answer)) for answer in answers]
    ids = torch.tensor(rows, device=policy.device)  # [answers, prompt + longest]
    logits = policy(ids[:, :-1]).logits[:, len(prompt) - 1 :].float()
    chosen = logits.log_softmax(2).gather(2, ids[:, len(prompt) :, None])[..., 0]
    return [row[: len(answer)] for row, answer in zip(chosen, answers, strict=True)]


def train(engine: Engine, policy: Any, steps: int, learning_rate: float) -> Iterator[Report]:
    optimizer = torch.optim.Adam(policy.parameters(), learning_rate)
    wanted = {"n": GROUP, "max_tokens": MAX_TOKENS, "logprobs": 0, "return_prompt_token_ids": True}
    for _ in range(steps):
        means, gaps = [], []
        for result in engine.complete(PROMPTS, **wanted, **ON_POLICY):
            if not (result.samples and result.prompt_token_ids):
                raise RuntimeError(f"prompt {result.line} failed: {result.error}")
            rewards = torch.tensor([reward(sample.text) for sample in result.samples])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            answers = [sample.token_ids for sample in result.samples]
            learned = token_logprobs(policy, result.prompt_token_ids, answers)
            losses = []
            for sample, advantage, own in zip(result.samples, advantages, learned, strict=True):
                # One update for each batch, so GRPO's ratio is 1 and needs no clip. What is left
                # to correct is that the engine rounds differently from the trainer.
                gap = own.detach() - own.new_tensor(sample.logprobs)
                losses.append(-advantage * (gap.exp().clamp(max=MOST_WEIGHT) * own).mean())
                gaps.append(gap.abs().max().item())
            (torch.stack(losses).mean() / len(PROMPTS)).backward()
            means.append(rewards.mean().item())
        optimizer.step()
        optimizer.zero_grad()
        engine.update_weights(policy.state_dict())
        yield Report(sum(means) / len(means), max(gaps))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a model to answer with digits.")
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    flags = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # A cache of a fixed size leaves the rest of the device's memory to the trainer.
    engine = Engine.load(flags.model, preset="lossless", device=device, kv_cache_tokens=8192)
    policy: Any = AutoModelForCausalLM.from_pretrained(
        flags.model, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
    )
    policy.to(device).eval()  # dropout would make it another policy than the engine's
    for step, report in enumerate(train(engine, policy, flags.steps, flags.learning_rate), 1):
        print(f"step {step}: reward {report.reward:.3f}, logprob gap {report.logprob_gap:.1e}")


if __name__ == "__main__":
    main()
