"""Seconds for `gen --help`, and for a whole `gen run` of one token, on a checkpoint of a shape.

The first run fills Triton's compile cache, if it is empty. The default shape is 1.5b.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors.torch import save_file

from sparsegen.kernels.backend import Kernels
from sparsegen.models.decoder import Decoder
from sparsegen.models.families import parse_config
from sparsegen.models.weights.loader import Loader
from sparsegen.models.weights.tensors import Index, RandomTensors
from sparsegen.runtime.bench.workloads import read_shape
from sparsegen.runtime.worker.devices import choose_device


class KeptTensors(RandomTensors):
    """Remembers what a model has read, which is then its checkpoint."""

    kept: dict[str, torch.Tensor] = {}

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, part: Index = ()
    ) -> torch.Tensor:
        return self.kept.setdefault(name, super().read(name, shape, dtype))


def save_random_checkpoint(config: dict[str, Any], folder: Path) -> None:
    """Its tokenizer has a made-up word for each id."""
    (decoder, names, weights), tensors = parse_config(config), KeptTensors(choose_device("auto"))
    Decoder(Loader(decoder, names, tensors, weights, Kernels("torch"), torch.bfloat16))
    save_file(tensors.kept, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    words = {f"w{token}": token for token in range(config["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


def seconds(*arguments: str, stdin: str = "") -> float:
    began = time.perf_counter()
    subprocess.run(["gen", *arguments], input=stdin, text=True, capture_output=True, check=True)
    return time.perf_counter() - began


def main(shape: str = "1.5b") -> None:
    print("gen --help:", *(f"{seconds('--help'):.2f}" for _ in range(3)))
    row = json.dumps({"prompt_token_ids": list(range(100)), "max_tokens": 1})
    with tempfile.TemporaryDirectory() as folder:
        save_random_checkpoint(read_shape(shape), Path(folder))
        torch.cuda.empty_cache()
        runs = [seconds("run", "-", "-m", folder, stdin=row) for _ in range(2)]
    print(f"gen run, from start to exit: first {runs[0]:.1f}, again {runs[1]:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
