import threading

import pytest
import torch

from megac import UnsupportedModelError
from megac.ir.graph import Heads, MatVec
from megac.models.trace import hooks, stand_ins, trace
from megac.runtime.cpu import CpuExecutor
from tests import tiny


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def shuffled(x):
    """One index map can say this, and not this twice."""
    return x.unflatten(-1, (2, 4, 2, 8)).permute(0, 1, 4, 2, 5, 3).flatten(2).unflatten(-1, (32, 4)).mT.flatten(2)


def with_activation(function):
    model = tiny.build("llama", torch.float32, num_key_value_heads=2)
    model.model.layers[1].mlp.act_fn = Function(function)
    return model


def test_the_graph_holds_each_layer_and_its_window():
    operations = [node.operation for node in trace(tiny.model("window-softcap")).graph.nodes]
    assert [(op.window, op.softcap) for op in operations if isinstance(op, Heads)] == [(5, 2.0), (0, 2.0)]
    assert sum(isinstance(op, MatVec) for op in operations) == 2 * 7 + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.nn.functional.gelu(x, approximate="tanh") + x.sigmoid() - x.relu() ** 2,
        lambda x: (1 - x).clamp(-1, 2) / (x.abs() + 1).sqrt() + (x * x + 1).log() * (x.exp() + 1).reciprocal(),
        lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * torch.linspace(0, 1, 128),
        lambda x: (x.view(1, -1, 8, 16) - x.view(1, -1, 8, 16).mean(-2, keepdim=True)).flatten(-2),
        lambda x: torch.maximum(x, x.sum(-1, keepdim=True) * 0.1),
        lambda x: torch.nn.functional.softplus(x, beta=2),
        lambda x: (x * 2).add_(x).relu_().flip(-1),
        lambda x: x.softmax(-1) * 50 + x.topk(3).values[..., 2:],
        lambda x: shuffled(shuffled(shuffled(x).tanh()) + 1),
    ],
)
def test_the_models_own_forward_is_what_is_compiled(function):
    lowered = tiny.lower(with_activation(function), sms=4)
    lowered.check(CpuExecutor(lowered.certified), [1, 2, 3], 12)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.cumsum(-1), r"model\.layers\.1\.mlp\.act_fn uses aten\.cumsum"),
        (lambda x: x.half().float(), r"act_fn uses aten\._to_copy to convert an activation to torch\.float16"),
        (
            lambda x: x[..., :64].mul_(2).sum(-1, keepdim=True) * x,
            r"act_fn uses aten\.mul_ to change a tensor in place",
        ),
        (lambda x: x.unsafe_chunk(2, -1)[0].mul_(2).sum(-1, keepdim=True) * x, r"mul_ to change a tensor in place"),
        (lambda x: x if torch.rand(()) < 2 else -x, r"act_fn cannot be traced"),
        (lambda x: x + torch.rand(128), r"act_fn uses aten\.rand"),
        (lambda x: x if x.sum() > 0 else -x, r"act_fn cannot be traced"),
    ],
)
def test_what_cannot_be_lowered_is_refused_with_its_module(function, message):
    with pytest.raises(UnsupportedModelError, match=message):
        trace(with_activation(function))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + torch.cat([torch.zeros(1, 1, 128), x[:, :-1]], 1),
        lambda x: x - x.mean(1, keepdim=True),
        lambda x: x + x[:, :1],
        lambda x: x * x.shape[1],
        lambda x: x * torch.arange(x.shape[1])[:, None],
        lambda x: x + 1 if x.shape[1] == 1 else x,
    ],
)
def test_what_one_token_cannot_show_is_refused(function):
    with pytest.raises(UnsupportedModelError, match=r"layers\.1\.mlp.* mixes positions outside attention"):
        trace(with_activation(function))


@pytest.mark.parametrize("remembers", [False, True])
def test_a_buffer_may_be_overwritten_and_may_not_keep_state(remembers):
    class Gain(torch.nn.Module):
        def forward(self, x):
            return x * self.gain.copy_(self.source * (self.gain if remembers else 2))

    model = with_activation(None)
    module = model.model.layers[1].mlp.act_fn = Gain()
    module.gain, module.source = torch.nn.Buffer(torch.ones(128)), torch.nn.Buffer(torch.randn(128))
    if remembers:
        with pytest.raises(UnsupportedModelError, match=r"act_fn uses aten\.copy_ to change a tensor in place"):
            trace(model)
    else:
        lowered = tiny.lower(model, sms=4)
        lowered.check(CpuExecutor(lowered.certified), [1, 2, 3], 8)


def test_an_embedding_keeps_the_shape_of_its_ids():
    class Centred(torch.nn.Embedding):
        def forward(self, ids):
            rows = super().forward(ids.flatten())
            return (rows - rows.mean(1, keepdim=True)).view(*ids.shape, -1)

    model = tiny.build("llama", torch.float32)
    model.model.embed_tokens.__class__ = Centred
    lowered = tiny.lower(model, sms=4)
    lowered.check(CpuExecutor(lowered.certified), [1, 2, 3], 8)


def test_a_model_that_cannot_be_copied():
    model = tiny.model("llama")
    model.lock = threading.Lock()
    with pytest.raises(UnsupportedModelError, match="cannot be copied"):
        trace(model)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("mamba", {}),
        ("bloom", {}),
        ("mpt", {}),
    ],
)
def test_models_that_would_trace_wrongly_are_refused(model_type, changes):
    with pytest.raises(UnsupportedModelError):
        trace(tiny.build(model_type, **changes))


def test_a_form_of_experts_that_a_later_transformers_adds_is_refused(monkeypatch):
    monkeypatch.setattr(hooks, "use_experts_implementation", lambda has_gate=True, has_norms=False: None)
    model = tiny.model("experts")
    trace(model)
    model.model.layers[1].mlp.experts.has_norms = True
    with pytest.raises(UnsupportedModelError, match="has experts with `has_norms`"):
        trace(model)


def test_a_dilated_convolution_is_refused():
    with pytest.raises(UnsupportedModelError, match="dilated convolution"):
        stand_ins.STAND_INS["causal_conv1d_fn"](torch.zeros(1, 4, 1), torch.zeros(4, 3), dilation=2)
