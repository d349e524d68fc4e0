"""`megac.compile(process_group=...)` in processes: on the CPU executor, and on one GPU through mapped memory."""

import copy
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import megac
from megac.generation.adapter import engine_of
from megac.models.load.quantised import footprint
from megac.runtime import group as groups
from tests import tiny
from tests.marks import slow
from tests.ranks.processes import on_each
from tests.speculation import drafters, targets
from tests.waiting import until

PROMPT = torch.tensor([list(range(3, 15))])


@pytest.fixture(autouse=True)
def one_gpu_serves_all(monkeypatch):
    monkeypatch.setenv(groups.OVERLAP, "1")


def spread(group, model, device="cpu", **options):
    return megac.compile(model, precision="exact", process_group=group, device=device, **options)


def assert_as_reference(compiled, model, ids=PROMPT, **settings):
    settings = dict(max_new_tokens=6, pad_token_id=0, attention_mask=ids != 0) | settings
    expected = tiny.reference(model).generate(ids, **settings)
    assert compiled.generate(ids, **settings).tolist() == expected.tolist()
    return expected


def _every_route(group, name, device):
    model = tiny.model(name)
    compiled = spread(group, model, device)
    megac.warm_up(compiled, max_tokens=32)
    first = assert_as_reference(compiled, model)  # a prefill, the head alone, and steps
    assert_as_reference(compiled, model, torch.cat([first, PROMPT[:, :3]], 1))  # rows, on a kept cache
    assert megac.last_call(compiled).reused_tokens >= PROMPT.shape[1]
    assert_as_reference(compiled, model, torch.tensor([[5, 6, 7], [0, 0, 9], [0, 2, 3]]), repetition_penalty=1.5)
    settings = dict(max_new_tokens=3, output_logits=True, return_dict_in_generate=True)  # a launch a token
    logits, expected = (
        torch.cat(own.generate(PROMPT + 1, **settings).logits) for own in (compiled, tiny.reference(model))
    )
    torch.testing.assert_close(logits.cpu(), expected, atol=2e-4, rtol=0)
    held = footprint(engine_of(compiled).weights.copies.values())
    return logits.tolist(), held / model.get_memory_footprint()


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("llama", 2),
        ("llama", 4),
        ("experts", 2),
        slow("experts", 4),
        ("delta", 2),
        slow("delta", 4),
        slow("state-space", 4),
    ],
)
def test_the_ranks_give_the_references_tokens_from_their_shares(name, count, device):
    logits, shares = zip(*on_each(count, _every_route, name, device), strict=True)
    assert all(own == logits[0] for own in logits) and max(shares) < 0.7


def _drafts(group, kind, folder, device):
    model = targets.target()
    compiled = spread(group, model, device, drafter=drafters.named(kind, model, folder / str(group.rank())))
    ids = torch.tensor([[3, 77, 5, 3, 77, 130, 9, 201, 3, 130, 77]])
    expected = tiny.reference(model).generate(ids, max_new_tokens=48)
    assert compiled.generate(ids, max_new_tokens=48, **drafters.FIXED).tolist() == expected.tolist()
    kept = megac.last_call(compiled).kept_drafts
    torch.manual_seed(group.rank())
    return kept, compiled.generate(ids, max_new_tokens=12, do_sample=True, **drafters.FIXED).tolist()


@pytest.mark.parametrize("kind", ["ngram", slow("model"), "eagle3", slow("dflash")])
def test_drafters(kind, tmp_path, device):
    first, second = on_each(2, _drafts, kind, tmp_path, device)
    assert first == second and first[0] > 0


def _from_files(group, folder):
    compiled = spread(group, folder / "model", quantize="int8")
    alone = megac.compile(folder / "model", precision="exact", quantize="int8", device="cpu")
    stored = spread(group, folder / "model", schedule=folder / "out")
    return [own.generate(PROMPT, max_new_tokens=6).tolist() for own in (compiled, alone, stored)]


def test_a_checkpoint_is_quantised_as_on_one_device_and_takes_a_stored_schedule(tmp_path):
    from typer.testing import CliRunner

    from megac.cli.app import app

    tiny.model("llama").save_pretrained(tmp_path / "model")
    flags = "--tensor-parallel", "2", "--quantize", "int8", "--precision", "exact", "-o", str(tmp_path / "out")
    result = CliRunner().invoke(app, ["compile", str(tmp_path / "model"), *flags], catch_exceptions=False)
    assert "2, with 8 exchanges a token" in result.output
    with pytest.raises(megac.InputError, match="is for --tensor-parallel 2, and the model runs on 1"):
        megac.compile(tmp_path / "model", schedule=tmp_path / "out", device="cpu")
    tokens = [own for rank in on_each(2, _from_files, tmp_path) for own in rank]
    assert all(own == tokens[0] for own in tokens)


def _adapted(group):
    import peft

    config = peft.LoraConfig(target_modules="all-linear", r=4, init_lora_weights=False, use_dora=True)
    model = peft.get_peft_model(tiny.model("llama").float(), config).eval()
    expected = model.generate(input_ids=PROMPT, max_new_tokens=6)
    return spread(group, model).generate(input_ids=PROMPT, max_new_tokens=6).tolist() == expected.tolist()


@pytest.mark.slow
def test_a_peft_model():
    assert on_each(2, _adapted) == [True, True]


class Acts:
    """A streamer that does something at the fourth new token."""

    def __init__(self, action):
        self.action, self.calls = action, 0

    def put(self, _):
        self.calls += 1
        if self.calls == 5:
            self.action()

    def end(self):
        pass


def _differing_calls(group, device):
    model, rank = tiny.model("llama"), group.rank()
    compiled, errors = spread(group, model, device), []

    def fails(ids=PROMPT, **settings):
        with pytest.raises((megac.InputError, ZeroDivisionError)) as caught:
            compiled.generate(ids, **dict(max_new_tokens=400) | settings)
        errors.append(str(caught.value))
        assert_as_reference(compiled, model)

    fails(PROMPT + rank)
    fails(max_new_tokens=5 + rank)
    fails(streamer=Acts(lambda: 1 / rank))

    torch.manual_seed(rank)
    sampling = dict(max_new_tokens=6, do_sample=True, temperature=5.0)
    draws = [compiled.generate(PROMPT, **sampling, **more).tolist() for more in ({}, dict(typical_p=0.9))]

    def late(ids, _):
        return torch.tensor([ids.shape[1] > 14 + rank], device=ids.device)

    return errors, draws, compiled.generate(PROMPT, max_new_tokens=9, stopping_criteria=[late]).shape[1]


def test_ranks_that_differ_get_an_error_or_the_first_ones_result_and_can_go_on(device):
    (errors, *results), (others, *same) = on_each(2, _differing_calls, device)
    assert all("are about to do different work" in error for error in errors[:2] + others[:2])
    assert errors[2] == "division by zero" and "Rank 0 ended the call with ZeroDivisionError" in others[2]
    assert results == same and results[1] == 15


def _loses_a_rank(group, sign, device):
    groups.LAG_SECONDS = 5 if sign == signal.SIGSTOP and device == "cpu" else 40
    compiled = spread(group, tiny.model("llama"), device)
    compiled.generate(PROMPT, max_new_tokens=2)
    times = []

    def lose():
        times.append(time.monotonic())
        if group.rank() == 1:
            os.kill(os.getpid(), sign)

    for _ in range(2):  # The first call may end well, if the kernel outlives its host.
        with pytest.raises(megac.DeviceError, match="lost another rank"):
            compiled.generate(PROMPT, max_new_tokens=200, streamer=Acts(lose))
    seconds = time.monotonic() - times[0]
    assert megac.compile(tiny.model("llama"), device=device).generate(PROMPT, max_new_tokens=2).shape == (1, 14)
    return seconds


@pytest.mark.parametrize(("sign", "count"), [(signal.SIGKILL, 2), slow(signal.SIGKILL, 4), (signal.SIGSTOP, 2)])
def test_a_rank_that_dies_or_freezes_gives_the_others_an_error_in_bounded_time(sign, count, device):
    seconds = on_each(count, _loses_a_rank, sign, device, stopped=[1])
    assert seconds.pop(1) is None
    print(f"after {sign.name} the others raised in {max(seconds):.1f} s")
    assert max(seconds) < (15 if sign == signal.SIGKILL or device == "cpu" else 60)


def _interrupted(group, folder):
    def interrupt(*_):
        raise KeyboardInterrupt

    if group.rank():
        with pytest.raises(megac.DeviceError, match="lost another rank"):
            spread(group, tiny.model("llama"))
        (folder / "heard").touch()
    else:
        megac.generation.spread.shell_of = interrupt
        with pytest.raises(KeyboardInterrupt):
            spread(group, tiny.model("llama"))
        until((folder / "heard").exists)  # while this process lives on, as in a notebook
    return True


def test_ctrl_c_while_one_rank_loads_reaches_it_and_frees_the_other(tmp_path):
    assert on_each(2, _interrupted, tmp_path) == [True, True]


def _refusals(group, folder):
    with pytest.raises(megac.InputError, match="missing is neither a folder nor"):
        spread(group, folder / ("model" if group.rank() else "missing"))
    with pytest.raises(megac.InputError, match="The ranks have different schedules"):
        spread(group, folder / "model", max_context=40 + group.rank())
    (other := tiny.model("llama")).model.layers[1].mlp.up_proj.weight += group.rank()
    with pytest.raises(megac.InputError, match="The ranks have different weights"):
        spread(group, other)
    compiled = spread(group, AutoModelForCausalLM.from_pretrained(folder / "model"))
    head = compiled.lm_head
    for misuse in (
        lambda: compiled(PROMPT),
        lambda: compiled.save_pretrained(folder / "saved"),
        lambda: copy.deepcopy(compiled),
        lambda: head.weight.mul_(2),
        lambda: compiled.to(torch.float16),
    ):
        with pytest.raises(megac.InputError, match="each holds only its share"):
            misuse()
    for settings in dict(num_beams=2), dict(output_hidden_states=True, return_dict_in_generate=True):
        with pytest.raises(megac.InputError, match="transformers cannot run a model that is spread"):
            compiled.generate(PROMPT, max_new_tokens=2, **settings)
    before, head.weight = head.weight, torch.nn.Parameter(torch.zeros(head.weight.shape, dtype=head.weight.dtype))
    with pytest.raises(megac.InputError, match="Change the original"):
        compiled.generate(PROMPT, max_new_tokens=2)
    head.weight = before
    alone = [dist.new_group([rank]) for rank in range(2)][group.rank()]
    assert spread(alone, tiny.model("llama"))(PROMPT).logits.shape == (1, 12, 256)
    return compiled.generate(PROMPT, max_new_tokens=2).shape[1]


def test_what_needs_the_whole_model_is_refused(tmp_path):
    tiny.model("llama").save_pretrained(tmp_path / "model")
    assert on_each(2, _refusals, tmp_path) == [14, 14]
    with pytest.raises(megac.InputError, match="process_group must be a torch"):
        megac.compile(tiny.model("llama"), process_group=2)
