"""generate() with every generated kernel on the host twin: prefill, batches, the penalty and stops."""

import pytest
import torch

import megac
from megac.generation.adapter import engine_of
from megac.measure.verify import random_prompts, verify
from megac.runtime.cpu import CpuBackend
from tests import tiny
from tests.marks import slow
from tests.twin.executor import TwinBackend


@pytest.mark.parametrize(
    ("name", "batch"),
    [
        ("llama", 8),
        slow("neox", 3),
        slow("llama-fp32", 2),
        slow("head-norms", 2),
        slow("wide", 5),
        slow("wide-neox", 4),
        ("experts", 3),
        slow("shared-expert", 2),
    ],
)
def test_a_padded_batch_matches_the_reference(monkeypatch, name, batch):
    monkeypatch.setattr("megac.api.CpuBackend", TwinBackend)
    model = tiny.model(name)
    ids = torch.randint(1, 40, (batch, 6)) * (torch.arange(6) >= torch.arange(batch)[:, None] % 4)
    settings = dict(attention_mask=ids != 0, max_new_tokens=3, pad_token_id=0, return_dict_in_generate=True)
    compiled, reference = megac.compile(model, precision="exact"), tiny.reference(model)
    expected = reference.generate(ids, output_logits=True, **settings)
    logits = compiled.generate(ids, output_logits=True, **settings).logits
    torch.testing.assert_close(logits, expected.logits, atol=2e-4, rtol=0)
    assert torch.equal(compiled.generate(ids, **settings).sequences, expected.sequences)
    if name == "llama":
        settings |= dict(
            max_new_tokens=9, repetition_penalty=0.2, eos_token_id=list(range(0, 256, 2)), min_new_tokens=2
        )
        for prompt in ids, ids[:, -2:] + 1:
            settings["attention_mask"] = prompt != 0
            assert torch.equal(
                compiled.generate(prompt, **settings).sequences, reference.generate(prompt, **settings).sequences
            )


@pytest.mark.parametrize("name", ["llama", slow("neox")])
def test_the_prefill_in_the_weights_dtype_keeps_the_fast_promise(monkeypatch, name):
    """As on a GPU, with its generated kernels. The decode steps run on the CPU executor."""
    compiled = megac.compile(tiny.model(name))
    engine_of(compiled).prefill.narrow = True
    monkeypatch.setattr(CpuBackend, "formula", TwinBackend.formula)
    assert verify(compiled, [random_prompts(compiled, [12, 12])], 24).holds
