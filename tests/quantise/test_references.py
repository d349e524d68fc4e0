"""Checkpoints whose tensors autoawq and gptqmodel packed and read. `make test-references` installs them."""

from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from tests.quantise import packers
from tests.quantise.packers import AWQ, GPTQ, assert_same, formats, loaded, quantised
from tests.quantise.test_methods import llama

if not (find_spec("awq") and find_spec("gptqmodel")):
    pytest.skip("needs the packages autoawq and gptqmodel: run `make test-references`", allow_module_level=True)

pytestmark = pytest.mark.filterwarnings("error:The model does not use", "ignore::DeprecationWarning")


def linear_with(values):
    linear = torch.nn.Linear(*values.shape[::-1], bias=False)
    linear.weight.data = values.clone()
    return linear


def assert_packed_alike(theirs, packer, key, shape, state, settings):
    """This ties the packers of the ordinary tests to the references."""
    torch.set_rng_state(state)
    own, _ = packer(key, shape, **settings)
    assert own.keys() == theirs.keys() and all(torch.equal(own[name], theirs[name]) for name in own)


def by_autoawq(key, shape, **settings):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    state, (_, scales, zeros, _, values) = torch.get_rng_state(), packers.integers(*shape, **settings)
    size = shape[1] if settings["group_size"] == -1 else settings["group_size"]
    module = WQLinear_GEMM.from_linear(linear_with(values), 4, size, scales=scales.T.float(), zeros=zeros.T)
    tensors = module.state_dict(prefix=key.removesuffix("weight"))
    assert_packed_alike(tensors, packers.awq, key, shape, state, settings)
    return tensors, dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, size).T


def by_gptqmodel(key, shape, **settings):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    state, (_, scales, zeros, groups, values) = torch.get_rng_state(), packers.integers(*shape, **settings)
    module = TorchLinear(*(settings[name] for name in ("bits", "group_size", "sym", "desc_act")), *shape[::-1])
    module.pack_original(linear_with(values), scales.float(), zeros.float(), groups.int())
    if settings["checkpoint_format"] == "gptq":
        convert_gptq_v2_to_v1_format_module(module, SimpleNamespace(bits=settings["bits"], pack_dtype=torch.int32))
    tensors = module.state_dict(prefix=key.removesuffix("weight"))
    assert_packed_alike(tensors, packers.gptq, key, shape, state, settings)
    return tensors, values


@pytest.mark.parametrize("group_size", [32, -1])
def test_awq(group_size, tmp_path):
    reference = quantised(llama(intermediate_size=160), tmp_path, AWQ | dict(group_size=group_size), pack=by_autoawq)
    assert_same(model := loaded(tmp_path), reference)
    assert len(formats(model)) == 7


@pytest.mark.parametrize("checkpoint_format", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("changes", [dict(desc_act=True), dict(sym=True, group_size=-1)], ids=str)
def test_gptq(checkpoint_format, bits, changes, tmp_path):
    settings = GPTQ | dict(bits=bits, checkpoint_format=checkpoint_format) | changes
    reference = quantised(llama(intermediate_size=160), tmp_path, settings, pack=by_gptqmodel)
    assert_same(model := loaded(tmp_path), reference)
    assert {format.ordered for format in formats(model).values()} == {settings["desc_act"]}
