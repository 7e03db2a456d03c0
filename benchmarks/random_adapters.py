"""LoRA adapters of random values for a Llama-like shape, on every projection of every layer."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

RANK = 16


def save_adapters(config: dict[str, Any], count: int, folder: Path) -> dict[str, str]:
    """As PEFT saves them. Returns their folders by name."""
    hidden, width = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = (head * config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
    sizes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    shapes = {
        f"base_model.model.model.layers.{layer}.{module}.lora_{side}.weight": shape
        for layer in range(config["num_hidden_layers"])
        for module, (outputs, inputs) in sizes.items()
        for side, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK)))
    }
    folders = {f"adapter-{number}": folder / str(number) for number in range(count)}
    for own in folders.values():
        own.mkdir(parents=True)
        (own / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": RANK}))
        tensors = {name: (0.02 * torch.randn(shape)).bfloat16() for name, shape in shapes.items()}
        save_file(tensors, own / "adapter_model.safetensors")
    return {name: str(own) for name, own in folders.items()}
