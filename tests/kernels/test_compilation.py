import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import support
from sparsegen.kernels import triton_ops
from support.compile_for import reduces_wrongly


def compiled_to_fit(capability, *prefixes):
    """The kernels' names. None takes more shared memory than the card has, or reduces wrongly."""
    quick = {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}
    environment = {**os.environ, **quick, "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "support.compile_for", str(capability), *prefixes]
    tests = Path(support.__file__).parents[1]
    done = subprocess.run(command, cwd=tests, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    binaries = [line.split() for line in done.stdout.splitlines()]
    assert [line for line in binaries if int(line[1]) > int(line[2])] == []
    return {name for name, *_ in binaries}


@pytest.mark.parametrize("capability", [90, pytest.param(86, marks=pytest.mark.other_cards)])
def test_every_kernel_compiles_and_fits_in_shared_memory(capability):
    source = "".join(path.read_text() for path in Path(triton_ops.__file__).parent.rglob("*.py"))
    launched = set(re.findall(r" launch\(\s*(_\w+),", source))
    left_to_cublas = set() if capability == 90 else {"_gated_product", "_batch_product"}
    assert compiled_to_fit(capability, "call_") == launched - left_to_cublas


@pytest.mark.other_cards
@pytest.mark.parametrize(
    ("capability", "prefixes"),
    # Beside sm_86, an A100 differs in attention's tiles, and Ada in its instructions for FP8.
    [(90, ["slow_"]), (86, ["slow_"]), (80, ["call_attention", "slow_"]), (89, ["call_fp8"])],
)
def test_so_do_the_slowest_forms_and_those_that_differ_on_other_cards(capability, prefixes):
    assert compiled_to_fit(capability, *prefixes) >= {"_attend_runs", "_attend_tile"}


@pytest.mark.parametrize(("axis", "is_wrong"), [(0, False), (1, True), (2, False)])
def test_a_reduction_over_unevenly_spaced_lanes_is_noticed(axis, is_wrong):
    lanes = "[[0, 0, 2], [0, 0, 4], [0, 4, 0], [1, 0, 0], [0, 1, 0]]"
    ir = f"""#linear1 = #ttg.linear<{{register = [[0, 0, 1], [0, 2, 0]], lane = {lanes}}}>
    %peak = "tt.reduce"(%logits) <{{axis = {axis} : i32}}> ({{
    }}) : (tensor<2x8x8xf32, #linear1>) -> tensor<f32>"""
    assert reduces_wrongly(ir) == is_wrong
