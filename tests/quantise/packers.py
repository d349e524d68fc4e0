"""Quantised checkpoints with random codes, packed by each method's formula, and the values that they stand for.

A packer takes a weight's key and its [out, in], and returns the tensors that replace it and their values in fp32.
"""

import re
import shutil

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from megac.models.load.prepare import Checkpoint
from megac.quantise.coded import Coded
from tests.models.load.folders import edit_json, edit_tensors

AWQ = dict(quant_method="awq", version="gemm", bits=4, group_size=32, zero_point=True, modules_to_not_convert=None)
GPTQ = dict(quant_method="gptq", bits=4, group_size=32, sym=False, desc_act=False)
FP8 = dict(quant_method="fp8", activation_scheme="dynamic", fmt="e4m3", weight_block_size=[32, 32])
MXFP4 = dict(quant_method="mxfp4", modules_to_not_convert=["model.layers.*.self_attn", "lm_head"])
PROJECTIONS = r".*(_proj|_proj_with_mqa|\.w\d)\.weight$"


def integers(rows, columns, bits=4, group_size=32, sym=False, desc_act=False, expert=0, **_):
    """Codes [out, in], scales and zero points [out, groups], each column's group, and the values."""
    groups = torch.arange(columns) // (columns if group_size == -1 else group_size)
    if desc_act:  # The seed gives one order to the matrices that share an input, and each expert its own.
        groups = groups[torch.randperm(columns, generator=torch.Generator().manual_seed(columns + expert))]
    grid, levels = (rows, int(groups.max()) + 1), 1 << bits
    codes, scales = torch.randint(levels, (rows, columns)), ((0.5 + torch.rand(grid)) * 0.3 / levels).half()
    zeros = torch.full(grid, levels // 2) if sym else torch.randint(levels, grid)
    zeros[0] = levels // 2 if sym else 0  # In GPTQ's first format, this borrows from the next output's.
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales.float()[:, groups]


def words(numbers, bits, order=None):
    """Along the last side. Field k of a word, from the lowest, holds its number `order[k]`."""
    fields = numbers.unflatten(-1, (-1, 32 // bits))
    return sum(fields[..., number] << bits * k for k, number in enumerate(order or range(32 // bits)))


def awq(key, shape, **settings):
    (codes, scales, zeros, _, values), order = integers(*shape, **settings), (0, 2, 4, 6, 1, 3, 5, 7)
    own = dict(qweight=words(codes.T, 4, order).int(), qzeros=words(zeros.T, 4, order).int(), scales=scales.T)
    return {key.removesuffix("weight") + name: tensor for name, tensor in own.items()}, values


def gptq(key, shape, bits=4, checkpoint_format="gptq", **settings):
    expert = int(found[1]) if (found := re.search(r"experts\.(\d+)", key)) else 0
    codes, scales, zeros, groups, values = integers(*shape, bits, expert=expert, **settings)
    qzeros = words(zeros.T - int(checkpoint_format == "gptq"), bits).int()
    own = dict(qweight=words(codes, bits).T.int(), qzeros=qzeros, scales=scales.T, g_idx=groups.int())
    return {key.removesuffix("weight") + name: tensor for name, tensor in own.items()}, values


def fp8(key, shape, weight_block_size=None, scale_fmt=None, **_):
    (*stack, rows, columns), codes = shape, (64 * torch.randn(shape)).to(torch.float8_e4m3fn)
    tall, wide = weight_block_size or (rows, columns)
    exponents = torch.randint(116, 119, (*stack, -(-rows // tall), -(-columns // wide)))
    scales = (exponents - 127.0).exp2() * (1 if scale_fmt else 1 + torch.rand(exponents.shape))
    values = codes.float() * scales[..., torch.arange(rows) // tall, :][..., torch.arange(columns) // wide]
    if not weight_block_size:
        inputs = {key.removesuffix("weight") + "input_scale": torch.ones(())} if not stack else {}
        return {key: codes, f"{key}_scale": scales.view(stack)} | inputs, values
    return {key: codes, f"{key}_scale_inv": exponents.byte() if scale_fmt else scales}, values


def mxfp4(key, shape, **_):
    """Here the values come from transformers, and `shape` is [experts, in, out]."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    grid = shape[0], shape[2], shape[1] // 32
    blocks, scales = torch.randint(256, (*grid, 16)).byte(), torch.randint(119, 123, grid).byte()
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{key}_blocks": blocks, f"{key}_scales": scales}, values


PACKERS = {"awq": awq, "gptq": gptq, "fp8": fp8, "mxfp4": mxfp4}


def quantised(model, folder, settings, pattern=PROJECTIONS, pack=None, auto=AutoModelForCausalLM, **saving):
    """Writes the checkpoint, and returns transformers' model in fp32 with the values that it stands for."""
    model.save_pretrained(folder, **saving)
    plain, changes, values = shutil.copytree(folder, folder / "plain"), {}, {}
    torch.manual_seed(1)
    for key, weight in load_file(folder / "model.safetensors").items():
        if re.match(pattern, key):
            tensors, values[key] = (pack or PACKERS[settings["quant_method"]])(key, tuple(weight.shape), **settings)
            changes |= {key: None} | {name: tensor.contiguous() for name, tensor in tensors.items()}
    assert values
    edit_tensors(plain, {key: tensor.contiguous() for key, tensor in values.items()})
    edit_tensors(folder, changes)
    edit_json(folder / "config.json", quantization_config=settings)
    return auto.from_pretrained(plain, dtype=torch.float32)


def loaded(folder, quantize=None):
    return Checkpoint(folder, None, quantize).load(torch.device("cpu"))


def formats(model):
    return {name: p.format for name, p in model.named_parameters(remove_duplicate=False) if isinstance(p, Coded)}


def assert_same(model, reference):
    """Codes give the reference's values exactly. A plain tensor has them rounded to its dtype."""
    own = dict(model.named_buffers()) | dict(model.named_parameters(remove_duplicate=False))
    for name, expected in reference.state_dict().items():
        found = own[name].dense(torch.float32) if isinstance(own[name], Coded) else own[name]
        expected = expected.dense(torch.float32) if isinstance(expected, Coded) else expected
        assert torch.equal(found.cpu(), expected.to("cpu", found.dtype)), name
