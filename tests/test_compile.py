import copy
import logging
from dataclasses import replace

import pytest
import torch

import megac
from megac import api
from megac.generation.adapter import engine_of
from megac.ir import serial
from megac.measure.verify import continuation
from tests import tiny


def test_a_loaded_model_is_shared_and_left_as_it_was():
    model = tiny.model("llama").train()
    state, config = copy.deepcopy(model.state_dict()), model.config.to_dict()
    attention, kind = model.config._attn_implementation, type(model)
    compiled = megac.compile(model, precision="exact")
    assert continuation(compiled, [1, 2], 8) == continuation(tiny.reference(model).eval(), [1, 2], 8)
    assert isinstance(compiled, kind) and type(compiled).__name__ == kind.__name__ and type(model) is kind
    assert all(a is b for a, b in zip(model.parameters(), compiled.parameters(), strict=True))
    assert model.training and model.config.to_dict() == config and model.config._attn_implementation == attention
    assert all(torch.equal(state[name], tensor) for name, tensor in model.state_dict().items())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_weights_changed_in_place_take_effect():
    model = tiny.model("neox")
    compiled = megac.compile(model, precision="exact")
    before = continuation(compiled, [1, 2], 8)
    model.gpt_neox.layers[1].input_layernorm.bias.data += 1
    assert before != continuation(compiled, [1, 2], 8) == continuation(tiny.reference(model), [1, 2], 8)
    model.gpt_neox.layers[1].float()
    assert continuation(compiled, [1, 2], 8) == continuation(tiny.reference(model), [1, 2], 8)
    model.gpt_neox.layers[1].to("meta")
    with pytest.raises(megac.InputError, match=r"layers\.1\.\S+ was compiled as .* on cpu, and is now .* on meta"):
        continuation(compiled, [1, 2], 8)


def test_another_dtype_makes_a_copy():
    model = tiny.model("llama")
    compiled = megac.compile(model, dtype="float32")
    assert (model.dtype, compiled.dtype) == (torch.bfloat16, torch.float32)
    assert continuation(compiled, [1, 2], 8) == continuation(tiny.reference(model), [1, 2], 8)


def test_a_compiled_model_compiles_again():
    again = megac.compile(megac.compile(tiny.model("llama")), max_context=16)
    assert len(continuation(again, [1], 15)) == engine_of(again).schedule.max_context == 16


def test_the_cpu_executor_is_announced_once(caplog):
    api._announce_cpu.cache_clear()
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            megac.compile(tiny.model("llama"))
    assert caplog.text.count("CPU executor") == 1


@pytest.mark.parametrize(
    "option",
    [
        dict(precision="best"),
        dict(max_context=0),
        dict(max_context=2.5),
        dict(dtype="int8"),
        dict(device="tpu"),
        dict(schedule=3),
    ],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises(megac.InputError, match=f"{next(iter(option))} must be"):
        megac.compile(tiny.model("llama"), **option)


def test_a_gpu_that_is_not_there():
    with pytest.raises(megac.DeviceError, match="There is no cuda:99"):
        megac.compile(tiny.model("llama"), device="cuda:99")


def stored(folder, schedule):
    (folder / "schedule.json").write_text(serial.dumps(schedule))
    return folder


def test_a_stored_schedule_is_what_runs(tmp_path):
    lowered = tiny.lowered("llama", sms=5, tagged=False)
    compiled = megac.compile(lowered.model, schedule=stored(tmp_path, lowered.schedule))
    assert engine_of(compiled).schedule == lowered.schedule
    assert continuation(compiled, [1, 2], 8) == continuation(tiny.reference(lowered.model), [1, 2], 8)
    with pytest.raises(megac.InputError, match="contradicts the schedule"):
        megac.compile(lowered.model, schedule=tmp_path, precision="fast")
    with pytest.raises(megac.InputError, match="made for another model"):
        megac.compile(tiny.model("neox"), schedule=tmp_path)


def test_an_unsafe_schedule_never_runs(tmp_path):
    lowered = tiny.lowered("llama", sms=5, tagged=False)
    stale = replace(lowered.schedule, arena=replace(lowered.schedule.arena, cleared=0))
    with pytest.raises(megac.UnsafeScheduleError, match="starts stale"):
        megac.compile(lowered.model, schedule=stored(tmp_path, stale))
