"""`quantize` through the public interface."""

import copy
import pickle

import pytest
import torch

import megac
from megac.generation.adapter import engine_of, uncompiled_model
from megac.ir import cost, serial
from megac.measure.verify import continuation, random_prompts, verify
from megac.quantise import rounding
from megac.quantise.coded import Coded, Use
from tests import tiny


def formats(model):
    return {name: p.format.codes for name, p in model.named_parameters(remove_duplicate=False) if isinstance(p, Coded)}


@pytest.mark.parametrize("name", tiny.CASES)
@pytest.mark.slow
def test_every_family_keeps_the_exact_promise(name):
    quantize = "int4" if sorted(tiny.CASES).index(name) % 2 else "int8"
    compiled = megac.compile(tiny.model(name), quantize=quantize, precision="exact")
    assert quantize in formats(compiled).values()
    parity = verify(compiled, [random_prompts(compiled, [7, 7])], 4)
    assert parity.holds and parity.rms_error < 1e-4


def test_the_original_stays_and_so_do_embeddings_and_routers():
    model = tiny.build(
        "qwen3_moe", **tiny.EXPERTS | dict(num_experts=40), moe_intermediate_size=64, tie_word_embeddings=True
    )
    compiled = megac.compile(model, quantize="int4")
    found = formats(compiled)
    assert not formats(model) and model.config.tie_word_embeddings and not compiled.config.tie_word_embeddings
    assert found.pop("lm_head.weight") == "int8" and set(found.values()) == {"int4"}
    assert "model.layers.0.mlp.experts.down_proj" in found and not any(
        n.endswith(("gate.weight", "tokens.weight")) for n in found
    )
    assert compiled.model.embed_tokens.weight.data_ptr() == model.lm_head.weight.data_ptr()


def test_bytes_count_codes_and_scales():
    plain, coded = (tiny.lowered("wide", "fast", quantize) for quantize in (None, "int8"))
    matrices = [p for p in coded.model.parameters() if isinstance(p, Coded)]
    saved = sum(2 * p.numel() - p.stored().numel() - 4 * len(p) for p in matrices)
    assert cost.weight_bytes(coded.schedule) == cost.weight_bytes(plain.schedule) - saved


@pytest.mark.parametrize("use", [Use(), Use(True), Use(False, "columns"), Use(True, "rows")], ids=str)
def test_rounding_is_within_half_a_step_or_better_than_that(use, monkeypatch):
    monkeypatch.setattr(rounding, "_PIECE", 1)
    weight = torch.randn((3, 50, 200)[not use.stack :], generator=torch.Generator().manual_seed(0))
    weight[..., 7, :] = weight[..., 7] = 0

    def error(format):
        return rounding.quantised("w", weight, format, use, torch.float32, weight.device).dense() - weight

    assert (error(rounding.INT8).abs() <= weight.abs().amax(-2 if use.transposed else -1, keepdim=True) / 253).all()
    searched = error(rounding.INT4)
    monkeypatch.setattr(rounding, "SHRINKS", (1.0,))
    plain = error(rounding.INT4)
    assert plain.abs().max() <= (weight.max() - weight.min()) / 29 and searched.square().sum() < plain.square().sum()


def test_a_folder_a_stored_schedule_and_copies_all_give_the_same_tokens(tmp_path):
    model = tiny.model("llama")
    model.save_pretrained(tmp_path)
    compiled = megac.compile(tmp_path, quantize="int4", device="cpu", precision="exact")
    (tmp_path / "schedule.json").write_text(serial.dumps(engine_of(compiled).schedule))
    expected = continuation(compiled, [1, 2, 3], 6)
    others = (
        megac.compile(model, schedule=tmp_path),
        megac.compile(compiled, precision="exact"),
        copy.deepcopy(compiled),
    )
    for other in (*others, pickle.loads(pickle.dumps(compiled))):
        assert formats(other) == formats(compiled) and continuation(other, [1, 2, 3], 6) == expected
    with torch.inference_mode():
        assert continuation(uncompiled_model(compiled).float(), [1, 2, 3], 6) == expected
        assert formats(megac.compile(compiled, dtype="float16")) == formats(other)
    assert formats(compiled) == formats(other)
    with pytest.raises(megac.InputError, match="another model, dtype or `quantize`"):
        megac.compile(model, schedule=tmp_path, quantize="int8")


def test_what_cannot_be_done_is_refused():
    model = tiny.model("llama")
    compiled = megac.compile(model, quantize="int8")
    for message, act in {
        "quantize must be": lambda: megac.compile(model, quantize="nf4"),
        "quantised already": lambda: megac.compile(compiled, quantize="int4"),
        "cannot be changed": lambda: compiled.lm_head.weight.mul_(2),
        "weight cannot": lambda: compiled.lm_head.weight.__setitem__(3, 0),
        "Change the original": lambda: setattr(compiled.lm_head.weight, "data", model.lm_head.weight),
        "lm_head.weight holds NaN": lambda: (
            model.lm_head.weight[3].fill_(torch.nan),
            megac.compile(model, quantize="int4"),
        ),
    }.items():
        with pytest.raises(megac.InputError, match=message):
            act()
