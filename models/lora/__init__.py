"""LoRA adapters (Hu et al., 2021), as PEFT saves them."""
