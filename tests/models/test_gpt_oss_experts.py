"""gpt-oss's stacks of experts, against transformers' own unpacking and its own module."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import GptOssConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP

from sparsegen.kernels.layout import ClampedSwiglu, Routing
from sparsegen.models.errors import CheckpointError
from sparsegen.models.layers.mlp import Mixture
from sparsegen.models.names import LLAMA_NAMES
from sparsegen.models.ranks import Ranks
from sparsegen.models.spec import ExpertsSpec
from sparsegen.models.weights.choice import stored_format
from sparsegen.models.weights.loader import Loader
from sparsegen.models.weights.stacks import GptOssExperts
from sparsegen.models.weights.update import GivenTensors, checked_manifest
from support.targets import TWINS, on_both_backends

AT, HIDDEN, WIDTH, EXPERTS = "model.layers.0.", 96, 160, 3
NAMES = replace(LLAMA_NAMES, experts=GptOssExperts())
SPEC = ExpertsSpec(EXPERTS, WIDTH, ClampedSwiglu(7.0), Routing(2, normalized=True))


def random_module(is_packed):
    """transformers' module, and its tensors as they are published. Many gates pass the limit."""
    sizes = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2}
    module = GptOssMLP(GptOssConfig(hidden_size=HIDDEN, intermediate_size=WIDTH, **sizes))
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_(std=0.5)
    tensors = module.state_dict()
    for name in ("experts.gate_up_proj", "experts.down_proj") if is_packed else ():
        _, inputs, outputs = tensors[name].shape
        blocks = torch.randint(256, (EXPERTS, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(122, 126, blocks.shape[:3], dtype=torch.uint8)
        tensors.pop(name).copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return module, {f"{AT}mlp.{name}": tensor for name, tensor in tensors.items()}


def loader_of(tensors, is_packed, target=TWINS, rank=0, size=1):
    given = GivenTensors(tensors, NAMES, torch.device(target.device))
    weights = stored_format({"quant_method": "mxfp4"} if is_packed else None)
    config = SimpleNamespace(hidden=HIDDEN)
    return Loader(config, NAMES, given, weights, target.kernels, torch.float32, Ranks(rank, size))


def assert_same_output(mixtures, module, device="cpu"):
    x = torch.randn(7, HIDDEN)
    actual = sum(mixture.forward(x.to(device)).sum(0) for mixture in mixtures)
    torch.testing.assert_close(actual.cpu(), module(x[None])[0][0], atol=1e-3, rtol=1e-4)


@on_both_backends
@pytest.mark.parametrize(("is_packed", "ranks"), [(True, 1), (True, 2), (False, 2)])
def test_the_output_is_transformers(target, is_packed, ranks):
    module, tensors = random_module(is_packed)
    loaders = [loader_of(tensors, is_packed, target, rank, ranks) for rank in range(ranks)]
    assert_same_output([Mixture(load, AT, SPEC) for load in loaders], module, target.device)
    assert loaders[0].tensors.unused(1) == []


def test_unquantised_stacks_and_their_biases_can_be_updated():
    load = loader_of(random_module(False)[1], False)
    mixture, (module, tensors) = Mixture(load, AT, SPEC), random_module(False)
    update = loader_of(tensors, False)
    checked_manifest(update.tensors, load.destinations, 1)
    for *_, refill in load.destinations.each:
        refill(update)
    assert_same_output([mixture], module)

    short = {name: x[:2] for name, x in tensors.items() if name.endswith("down_proj_bias")}
    with pytest.raises(CheckpointError, match="down_proj_bias holds fewer experts"):
        checked_manifest(loader_of(short, False).tensors, load.destinations, 1)
