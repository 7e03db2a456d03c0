"""Adapters that PEFT itself makes, saves and runs."""

import peft
import torch

from .checkpoints import oracle


def save_adapter(base, folder, seed=0, **options):
    """Returns PEFT's model with that adapter."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(oracle(base), config).eval()
    draws = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:  # B starts at 0, where no mistake would show
            parameter.data.normal_(std=0.1, generator=draws)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model
