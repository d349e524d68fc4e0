"""The prefill's buckets and graphs. On the CPU a stand-in records them, under the rules of a CUDA graph."""

import logging
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

import megac
from megac.generation.adapter import engine_of
from megac.measure.verify import continuation, greedy, random_prompts, verify
from megac.runtime import prefill
from megac.runtime.attend import attend
from megac.runtime.cpu import CpuBackend
from tests import tiny
from tests.marks import slow


def at_its_address(tensor):
    """It keeps the memory that the tensor has now, whatever becomes of the tensor."""
    return tensor.detach() if type(tensor) in (torch.Tensor, torch.nn.Parameter) else tensor


class Capture(TorchDispatchMode):
    """Notes each kernel with its memory, and runs none. A kernel that would allocate its result is refused."""

    def __init__(self):
        super().__init__()
        self.kernels = []

    def note(self, function, *args, **kwargs):
        with _disable_current_modes():
            args, kwargs = tree_map_only(torch.Tensor, at_its_address, (args, kwargs))
        self.kernels.append(partial(function, *args, **kwargs))

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        assert func._schema.is_mutable, f"{func} allocates"
        self.note(func, *args, **kwargs)
        return kwargs.get("out", args[0])


class RecordingBackend(CpuBackend):
    def __init__(self, ranks):
        super().__init__(ranks)
        self.recorder, self.capture, self.replays = self, None, 0

    def kernel(self, function, *args):
        return self.capture.note(function, *args) if self.capture else function(*args)

    def formula(self, work):
        return partial(self.kernel, super().formula(work))

    def dense(self, matrix, room):
        self.kernel(super().dense, matrix, room)
        return room[: matrix.numel()].view(matrix.shape)

    def attend(self, query, *others):
        """It is the one step in a graph that allocates."""
        with _disable_current_modes():
            result = torch.empty_like(query).flatten(1)
        self.kernel(lambda *args: result.copy_(attend(*args)), query, *others)
        return result

    def record(self, work):
        with mock.patch("megac.runtime.attend.attend", self.attend), Capture() as self.capture:
            work()
        kernels, self.capture = self.capture.kernels, None
        return lambda: [kernel() for kernel in kernels]

    def replaying(self):
        self.replays += 1
        return nullcontext()


@pytest.fixture
def compile(device, monkeypatch):
    monkeypatch.setattr("megac.api.CpuBackend", RecordingBackend)
    return lambda name, quantize=None, **options: megac.compile(tiny.model(name, quantize), device=device, **options)


def first_logits(model, prompts):
    engine_of(model).pool.kept.clear()
    return greedy(model, prompts, 1, output_logits=True, return_dict_in_generate=True, use_cache=False).logits[0]


@pytest.mark.parametrize(
    ("name", "quantize", "precision"),
    [
        ("llama", None, "fast"),
        ("head-norms", None, "exact"),
        ("odd-sizes", "int4", "fast"),
        ("shared-expert", None, "fast"),
        slow("experts", "int8", "exact"),
        slow("gpt2", None, "fast"),
        slow("neox", None, "fast"),
        slow("mixed-windows", None, "fast"),
    ],
)
def test_a_replay_has_the_bits_of_the_first_run_and_keeps_the_promise(compile, name, quantize, precision):
    model = compile(name, quantize, precision=precision)
    engine_of(model).prefill.narrow = precision == "fast"  # as on a GPU
    prompts = [random_prompts(model, lengths) for lengths in ([40], [70], [45, 45, 45])]
    eager = [first_logits(model, rows) for rows in prompts]
    assert not engine_of(model).prefill._recorded
    for _ in range(2):
        assert all(torch.equal(first_logits(model, rows), own) for rows, own in zip(prompts, eager, strict=True))
    assert list(engine_of(model).prefill._recorded) == [(64, True), (128, True), (192, False)]
    assert verify(model, [random_prompts(model, lengths, seed=1) for lengths in ([33], [17, 17, 17])], 12).holds


@pytest.mark.parametrize("change", ["in place", "replace", "longer tables"])
def test_graphs_follow_the_model(compile, change):
    model = compile("llama", precision="exact")
    weight = model.model.layers[1].mlp.up_proj.weight
    for seed in range(2):
        continuation(model, *random_prompts(model, [40], seed), 1)
    graphs, start = engine_of(model).prefill._recorded[64, True], []
    if change == "in place":
        weight.data.mul_(-1)
    elif change == "replace":
        weight.data = -weight.data
    else:
        start = continuation(model, *random_prompts(model, [1100]), 1)
    for seed in range(2, 4):
        prompt = start + random_prompts(model, [40], seed)[0]
        assert continuation(model, prompt, 4) == continuation(tiny.reference(model), prompt, 4)
    assert (engine_of(model).prefill._recorded[64, True] is graphs) == (change != "replace")


def test_the_padding_of_a_whole_pass_spoils_nothing(compile):
    model = compile("llama", precision="exact")
    model.model.embed_tokens.weight[0] = torch.nan
    for seed in range(3):
        prompt = [max(1, token) for token in random_prompts(model, [40], seed)[0]]
        assert continuation(model, prompt, 2) == continuation(tiny.reference(model), prompt, 2)
    assert list(engine_of(model).prefill._recorded) == [(64, True)]


def test_what_is_kept_is_bounded_whatever_the_lengths(compile, monkeypatch):
    model = compile("llama")
    own = engine_of(model).prefill
    monkeypatch.setattr(prefill, "MOST_BYTES", 100 * own.plan.token_bytes)
    for length in range(33, 140, 3):
        greedy(model, random_prompts(model, [length], length), 1)
    workspaces = {frame.workspace for frame, _ in own._recorded.values()}
    assert list(own._recorded) == [(64, False)] and [workspace.nbytes for workspace in workspaces] == [
        64 * own.plan.token_bytes
    ]
    engine_of(model).release()
    assert not own._recorded and own._memory is None


def test_a_failed_recording_costs_only_time(compile, monkeypatch, caplog):
    def fail(work):
        raise megac.DeviceError("operation not permitted when stream is capturing")

    model = compile("llama", precision="exact")
    monkeypatch.setattr(engine_of(model).backend.recorder, "record", fail)
    with caplog.at_level(logging.WARNING, "megac"):
        for (prompt,) in (random_prompts(model, [40], seed) for seed in range(3)):
            assert continuation(model, prompt, 2) == continuation(tiny.reference(model), prompt, 2)
    assert caplog.text.count("cannot record a CUDA graph") == 1


def test_after_a_warm_up_no_call_builds_anything(compile, monkeypatch):
    model, settings = compile("llama"), dict(do_sample=True, top_p=0.9)
    conversation = continuation(model, *random_prompts(model, [40]), 2)
    before, state = megac.last_call(model), torch.get_rng_state()
    megac.warm_up(model, max_tokens=220, **settings)
    assert megac.last_call(model) == before and torch.equal(torch.get_rng_state(), state)
    engine = engine_of(model)
    for owner, name in (
        (engine.backend, "executor"),
        (engine.backend.recorder, "record"),
        (engine.traced.tables, "compute"),
    ):
        monkeypatch.setattr(owner, name, None)
    for prompt in conversation, *random_prompts(model, [1, 5, 12, 40, 100, 217], seed=1):
        model.generate(torch.tensor([prompt]), max_new_tokens=3, **settings)
        assert (megac.last_call(model).reused_tokens == 41) == (prompt is conversation)
