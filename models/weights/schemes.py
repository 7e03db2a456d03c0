"""The tensors in which each library stores a 4-bit matrix of O outputs, I inputs and G groups."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.four_bit import MIDDLE, nibbles
from ..errors import CheckpointError
from .format import Shard
from .four_bit import Codes, Scheme, runs_of
from .fp8 import refuse_smoothing
from .tensors import Tensors, type_name

AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of a word's eight outputs, among its codes


@dataclass(frozen=True)
class Awq(Scheme):
    """`qweight` [I, O / 8], `qzeros` [G, O / 8] and `scales` [G, O]."""

    kind = "uint4"
    group_sizes: tuple[int, ...]

    def stores(self, tensors: Tensors, module: str) -> bool:
        return tensors.dtype_of(f"{module}.qweight") is not None

    def read(self, tensors: Tensors, shard: Shard) -> Codes:
        at = shard.module
        if tensors.dtype_of(smoothing := f"{at.rpartition('.')[0]}.act.scales"):
            raise CheckpointError(f"tensor {smoothing} rescales inputs, which is not supported")
        count, groups = _groups(tensors, f"{at}.scales", 0, self.group_sizes, shard)

        def by_output(name: str, height: int, part: slice) -> Tensor:
            shape, words = (height, -(-shard.outputs // 8)), _covering(shard.rows, 8)
            codes = nibbles(_stored(tensors, name, torch.int32, shape, (part, words)))
            return _within(codes.unflatten(1, (-1, 8))[..., AWQ_PLACES].flatten(1), shard.rows, 8).T

        codes = by_output(f"{at}.qweight", shard.inputs, shard.part[1])
        zeros = by_output(f"{at}.qzeros", count, slice(None))
        return Codes(self.kind, codes, groups, _scales_by_group(tensors, shard, count), zeros)


@dataclass(frozen=True)
class Gptq(Scheme):
    """`qweight` [I / 8, O], `qzeros` [G, O / 8], `scales` [G, O] and `g_idx` [I]."""

    kind = "uint4"
    group_sizes: tuple[int, ...]
    lowers_zeros: bool  # the first version stores each word of them less 0x11111111

    def stores(self, tensors: Tensors, module: str) -> bool:
        return tensors.dtype_of(f"{module}.qweight") is not None

    def read(self, tensors: Tensors, shard: Shard) -> Codes:
        at, rows = shard.module, shard.rows
        shape, words = (-(-shard.inputs // 8), shard.outputs), _covering(shard.columns, 8)
        packed = _stored(tensors, f"{at}.qweight", torch.int32, shape, (words, shard.part[0]))
        count, groups = _groups(tensors, f"{at}.scales", 0, self.group_sizes, shard, f"{at}.g_idx")
        shape, words = (count, -(-shard.outputs // 8)), _covering(rows, 8)
        zeros = _stored(tensors, f"{at}.qzeros", torch.int32, shape, (slice(None), words))
        zeros = _within(nibbles(zeros + 0x11111111 * self.lowers_zeros), rows, 8).T
        codes = _within(nibbles(packed.T), shard.columns, 8)
        return Codes(self.kind, codes, groups, _scales_by_group(tensors, shard, count), zeros)


@dataclass(frozen=True)
class PackQuantized(Scheme):
    """compressed-tensors' integers: `weight_packed` [O, I / 8] and `weight_scale` [O, G].

    There may be a `weight_zero_point` [O / 8, G] and a `weight_g_idx` [I].
    """

    kind = "uint4"
    group_sizes: tuple[int, ...]

    def stores(self, tensors: Tensors, module: str) -> bool:
        return tensors.dtype_of(f"{module}.weight_packed") == torch.int32

    def read(self, tensors: Tensors, shard: Shard) -> Codes:
        at, rows = f"{shard.module}.weight_", shard.rows
        codes = _along_inputs(tensors, at + "packed", torch.int32, shard)
        count, groups = _groups(tensors, at + "scale", 1, self.group_sizes, shard, at + "g_idx")
        scales = tensors.read(at + "scale", (shard.outputs, count), torch.float32, shard.part[:1])
        zeros = torch.full_like(scales, MIDDLE, dtype=torch.uint8)
        if tensors.dtype_of(name := at + "zero_point"):
            shape = -(-shard.outputs // 8), count
            packed = _stored(tensors, name, torch.int32, shape, (_covering(rows, 8),))
            zeros = _within(nibbles(packed.T), rows, 8).T
        _pass_over(tensors, at + "shape")
        return Codes(self.kind, codes, groups, scales, zeros)


@dataclass(frozen=True)
class Nvfp4(Scheme):
    """Codes [O, I / 2], an e4m3 `weight_scale` [O, I / 16], and one scale for the whole matrix."""

    kind = "nvfp4"
    group_sizes = (16,)
    codes: str
    whole_scale: str
    divides: bool  # by that scale

    def stores(self, tensors: Tensors, module: str) -> bool:
        has_bytes = tensors.dtype_of(f"{module}.{self.codes}") == torch.uint8
        return has_bytes and tensors.dtype_of(f"{module}.weight_scale") != torch.uint8

    def read(self, tensors: Tensors, shard: Shard) -> Codes:
        at, shape = shard.module, (shard.outputs, -(-shard.inputs // 16))
        refuse_smoothing(tensors, at)
        codes = _along_inputs(tensors, f"{at}.{self.codes}", torch.uint8, shard)
        name = f"{at}.weight_scale"
        scales = _stored(tensors, name, torch.float8_e4m3fn, shape, shard.part[:1])
        if (scales := scales.view(torch.uint8)).max() >= 0x7F:
            raise CheckpointError(f"tensor {name} has scales that are negative or not numbers")
        name = f"{at}.{self.whole_scale}"
        factor = tensors.read(name, (1,) if tensors.shape_of(name) else (), torch.float32).view(1)
        _pass_over(tensors, f"{at}.input_global_scale")
        groups, factor = runs_of(16, shard), 1 / factor if self.divides else factor
        return Codes(self.kind, codes, groups, scales, factor=factor)


@dataclass(frozen=True)
class Mxfp4(Scheme):
    """`weight_packed` [O, I / 2] and an e8m0 `weight_scale` [O, I / 32].

    These are compressed-tensors' names, under which `stacks` also presents gpt-oss's experts.
    """

    kind = "mxfp4"
    group_sizes = (32,)

    def stores(self, tensors: Tensors, module: str) -> bool:
        has_bytes = tensors.dtype_of(f"{module}.weight_packed") == torch.uint8
        return has_bytes and tensors.dtype_of(f"{module}.weight_scale") != torch.float8_e4m3fn

    def read(self, tensors: Tensors, shard: Shard) -> Codes:
        at, shape = f"{shard.module}.weight_", (shard.outputs, -(-shard.inputs // 32))
        codes = _along_inputs(tensors, at + "packed", torch.uint8, shard)
        scales = _stored(tensors, at + "scale", torch.uint8, shape, shard.part[:1])
        return Codes(self.kind, codes, runs_of(32, shard), scales)


def _stored(
    tensors: Tensors, name: str, dtype: torch.dtype, shape: tuple[int, ...], part: tuple[slice, ...]
) -> Tensor:
    if (found := tensors.dtype_of(name)) is None:
        raise CheckpointError(f"tensor {name} is missing")
    if found != dtype:
        raise CheckpointError(
            f"tensor {name} is stored as {type_name(found)}, but its format has {type_name(dtype)}"
        )
    return tensors.read_stored(name, shape, part)


def _covering(run: range, per_word: int) -> slice:
    """The words that hold this run of codes."""
    return slice(run.start // per_word, -(-run.stop // per_word))


def _within(codes: Tensor, run: range, per_word: int) -> Tensor:
    """The run, from all the codes of the words that cover it."""
    return codes.narrow(1, run.start % per_word, len(run))


def _along_inputs(tensors: Tensors, name: str, dtype: torch.dtype, shard: Shard) -> Tensor:
    per_word = 2 * dtype.itemsize
    shape, words = (shard.outputs, -(-shard.inputs // per_word)), _covering(shard.columns, per_word)
    packed = _stored(tensors, name, dtype, shape, (shard.part[0], words))
    return _within(nibbles(packed), shard.columns, per_word)


def _scales_by_group(tensors: Tensors, shard: Shard, count: int) -> Tensor:
    name, part = f"{shard.module}.scales", (slice(None), shard.part[0])
    return tensors.read(name, (count, shard.outputs), torch.float32, part).T


def _groups(
    tensors: Tensors, scales: str, axis: int, sizes: tuple[int, ...], shard: Shard, index: str = ""
) -> tuple[int, Tensor]:
    """The number of groups, which the scales have along this axis, and each column's group.

    index: a tensor that lists the inputs' groups, if it is stored
    """
    shape = tensors.shape_of(scales)
    count = shape[axis] if len(shape) == 2 else 0
    if index and tensors.dtype_of(index):
        groups = tensors.read_stored(index, (shard.inputs,)).cpu().long()
        if groups.min() < 0 or groups.max() >= count:
            raise CheckpointError(f"tensor {index} names groups that {scales} does not have")
        return count, groups[shard.part[1]]
    widths = {min(size, shard.inputs) if size > 0 else shard.inputs for size in sizes}
    fitting = [width for width in widths if -(-shard.inputs // width) == count]
    if len(fitting) != 1:
        fits = "several" if fitting else "none"
        raise CheckpointError(
            f"tensor {scales} has shape {list(shape)}, which fits {fits} of the config's "
            f"group sizes for a matrix of {[shard.outputs, shard.inputs]}"
        )
    return count, runs_of(fitting[0], shard)


def _pass_over(tensors: Tensors, name: str) -> None:
    """A tensor that says nothing new, or that scales activations, is no cause for a warning."""
    if tensors.dtype_of(name):
        tensors.read_stored(name, tensors.shape_of(name))
