"""Compile kernels for a card that is not here: `python -m support.compile_for 90 call_` in tests/.

The last arguments choose functions of `kernel_calls` by the start of their names.
The wrappers are called as usual, on CPU tensors, with a driver that only names the target.
"""

import importlib
import json
import pkgutil
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from sparsegen.kernels.triton_ops import launch
from support import kernel_calls

CARDS = {
    80: launch.Card(80, 108, 163 * 1024),
    86: launch.Card(86, 84, 99 * 1024),
    89: launch.Card(89, 128, 99 * 1024),
    90: launch.Card(90, 132, 227 * 1024),
}


def pretend(card):
    """Make launches compile and not run; returns the list that collects the binaries."""
    launch.INTERPRETER = card
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    torch.nn.functional.linear = lambda x, weight, bias: x.new_empty(len(x), len(weight))
    binaries, run = [], JITFunction.run
    JITFunction.run = lambda kernel, *args, warmup, **options: binaries.append(
        run(kernel, *args, warmup=True, **options)
    )
    return binaries


def calls(prefixes):
    modules = pkgutil.iter_modules(kernel_calls.__path__, "support.kernel_calls.")
    members = (vars(importlib.import_module(module.name)) for module in modules)
    return [call for own in members for name, call in own.items() if name.startswith(prefixes)]


def reduces_wrongly(ir):
    """Triton 3.6 shuffles the wrong lanes if those along a reduced axis are not evenly spaced."""
    lanes = dict(re.findall(r"(#linear\d*) = #ttg.linear<.*?lane = (\[\[.*?\]\])", ir))
    reduction = r'"tt.reduce".*?axis = (\d+).*?\n *}\) : \(tensor<(.*?)\) ->'
    for axis, layout in re.findall(reduction, ir, re.DOTALL):
        axis, name = int(axis), re.search(r"#linear\d*", layout)
        for sliced in re.findall(r"dim = (\d+)", layout.split("tensor<")[0]):
            axis += axis >= int(sliced)
        bits = [
            bit for bit, at in enumerate(json.loads(lanes[name[0]]) if name else []) if at[axis]
        ]
        if bits and bits[-1] - bits[0] >= len(bits):
            return True
    return False


if __name__ == "__main__":
    card = CARDS[int(sys.argv[1])]
    binaries = pretend(card)
    for call in calls(tuple(sys.argv[2:])):
        call()
    for binary in binaries:
        assert not reduces_wrongly(binary.asm["ttgir"]), binary.name
        print(binary.name, binary.metadata.shared, card.shared_bytes)
