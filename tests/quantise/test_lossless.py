"""`quantize="lossless"`: the packing, the kernels that decode it, and whole models."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import megac
from megac.generation.adapter import engine_of
from megac.ir import cost, serial
from megac.ir.target import TARGETS
from megac.measure.verify import continuation, random_prompts, verify
from megac.models import load
from megac.models.load.prepare import placed
from megac.quantise import lossless as packing
from megac.quantise.coded import Use, tensors_of
from megac.quantise.lossless import Lossless, lossless
from megac.runtime.cuda import CudaBackend, CudaExecutor
from megac.runtime.driver import device_target
from megac.schedule.knobs import Variant
from tests import real, tiny
from tests.marks import slow, slow_but
from tests.speculation import drafters
from tests.speculation.targets import target
from tests.twin.executor import TwinBackend, TwinExecutor

CPU = torch.device("cpu")
USES = [Use(), Use(True), Use(False, "columns"), Use(True, "rows")]


@pytest.fixture
def always_packs(monkeypatch):
    """Tiny matrices are mostly padding, and would stay as they are."""
    monkeypatch.setattr(Lossless, "pays", lambda _: True)


def same_bits(first, second):
    return torch.equal(first.contiguous().view(torch.int16), second.contiguous().view(torch.int16))


def all_patterns(shuffled):
    patterns = (
        torch.randperm(1 << 16, generator=torch.Generator().manual_seed(0)) if shuffled else torch.arange(1 << 16)
    )
    return patterns.short().view(torch.bfloat16).view(-1, 256)


def with_outliers(weight, seed=0):
    """From none to a dozen in a record, so that some are patched and some spilled: zeros, and tiny and huge weights."""
    generator = torch.Generator().manual_seed(seed)
    chance = torch.linspace(0, 0.008, weight.shape[-2])[:, None]
    factors = torch.tensor([0, 2.0**-30, 2.0**-16, 8])[torch.randint(4, weight.shape, generator=generator)]
    return weight.where(torch.rand(weight.shape, generator=generator) >= chance, weight * factors.to(weight.dtype))


def gaussian(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).bfloat16()


def backend_on(device):
    return CudaBackend(torch.device("cuda", 0)) if device == "cuda" else TwinBackend()


def packed_names(model):
    return {name for name, p in model.named_parameters(remove_duplicate=False) if isinstance(p, Lossless)}


@pytest.mark.parametrize("shuffled", [False, True])
def test_all_65536_patterns_come_back_from_torch_and_from_the_kernel(shuffled, device):
    """Sorted, they need no patch. Shuffled, every record is spilled."""
    weight, backend = all_patterns(shuffled).to(device), backend_on(device)
    packed = lossless(weight, Use(), weight.device)
    assert same_bits(packed.dense(), weight) and packed.pays() != shuffled
    with backend.current():
        assert same_bits(backend.dense(packed, weight.new_empty(packed.padded_size)), weight)


def test_every_high_byte_comes_back_from_a_patch(device):
    weight, backend = gaussian(1024, 128), backend_on(device)
    weight.view(torch.int16).view(-1)[5::512] = (torch.arange(256) * 257).short()
    packed = lossless(weight, Use(), torch.device(device))
    with backend.current():
        decoded = backend.dense(packed, weight.new_empty(packed.padded_size, device=device))
    assert not len(packed.scales) and same_bits(packed.dense().cpu(), weight) and same_bits(decoded.cpu(), weight)


@settings(max_examples=40)
@given(st.sampled_from(USES), st.integers(1, 70), st.integers(1, 300), st.integers(0, 9), st.sampled_from([1, 1 << 24]))
def test_any_shape_comes_back(use, rows, columns, seed, piece):
    weight = with_outliers(gaussian(*(3, rows, columns)[not use.stack :]), seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_PIECE", piece)
        packed = lossless(weight, use, CPU)
    assert same_bits(packed.dense(), weight) and same_bits(packed[-1], weight[-1])
    assert packed.stored().dense().isfinite().all()


def test_it_takes_12_bits_and_little_more_with_five_times_the_outliers():
    weight = gaussian(1024, 2048)
    weight[torch.rand(weight.shape, generator=torch.Generator().manual_seed(2)) < 4e-4] = 0
    weight[100:200], weight[300] = 0, weight[300] * 2.0**-40  # rows that only pad, or are dead
    assert sum(part.nbytes for part in tensors_of(lossless(weight, Use(), CPU))) < 0.76 * weight.nbytes


@pytest.mark.parametrize("name", ["SmolLM2-135M-Instruct", slow("SmolLM2-360M-Instruct")])
def test_real_weights_come_back_bit_for_bit(name):
    model = load.load_pretrained(f"HuggingFaceTB/{name}", None)
    packed = placed(model, CPU, None, "lossless")
    assert len(packed_names(packed)) == 7 * model.config.num_hidden_layers + 1
    for key in packed_names(packed):
        assert same_bits(packed.get_parameter(key).dense(), model.get_parameter(key)), key


def outlying(name):
    model = tiny.model(name)
    for weight in (weight for weight in model.parameters() if weight.dim() > 1):
        weight.copy_(with_outliers(weight))
    return model


@pytest.mark.parametrize(
    ("name", "knobs"),
    [
        ("wide", dict(chunk=1024)),
        slow("wide", dict(variant=Variant(8))),
        ("gpt2", dict(variant=Variant(2))),
        slow("neox-serial", dict(target=TARGETS["a100"])),
        ("experts", {}),
        slow("sinks", dict(variant=Variant(4))),
    ],
)
def test_the_kernel_gives_the_logits_of_the_original(name, knobs, device, always_packs):
    """Without experts, whose columns are padded otherwise, they are the very bits of the bf16 kernel's."""
    if device == "cuda":
        knobs = knobs | {"target": device_target(torch.device("cuda", 0))}
    original = outlying(name).to(device)
    packed = placed(original, original.device, None, "lossless")
    assert any(len(packed.get_parameter(key).scales) for key in packed_names(packed))

    def logits(model):
        lowered = tiny.lower(model, **({"sms": 3} if device == "cpu" else {}) | knobs)
        executor = (
            CudaExecutor(lowered.certified, model.device) if device == "cuda" else TwinExecutor(lowered.certified)
        )
        return lowered.check(executor, [1, 2, 3], 5, tolerance=5e-5).logits

    found = logits(packed)
    assert name != "wide" or torch.equal(found, logits(original))


@pytest.mark.parametrize(
    ("tokens", "rows", "columns", "bulk_copies"),
    [(5, 21, 200, False), (16, 136, 1040, True), slow(130, 40, 144, True), slow(40, 1100, 700, False)],
)
def test_a_short_prompt_is_multiplied_without_unpacking(tokens, rows, columns, bulk_copies, device):
    weight, backend = with_outliers(gaussian(rows + 8, columns)).to(device), backend_on(device)
    backend.target = replace(backend.target, bulk_copies=bulk_copies and backend.target.bulk_copies)
    packed = lossless(weight, Use(), weight.device).stored()
    x, y = gaussian(tokens, packed.shape[1]).to(device), weight.new_empty(tokens, rows)
    x[:, columns:] = 0
    with backend.current():
        backend.multiply(packed, 8, x, y, weight.new_empty(1 << 16))
    torch.testing.assert_close(y.float(), x[:, :columns].float() @ weight[8:].float().T, rtol=2**-8, atol=1e-3)


BF16_CASES = [name for name, case in (tiny.CASES | tiny.NEWER_CASES).items() if case[1] == torch.bfloat16]


@pytest.mark.parametrize("name", slow_but(BF16_CASES, "delta", "latent-groups"))
def test_every_family_gives_the_originals_tokens(name, always_packs):
    original = tiny.model(name)
    compiled = megac.compile(original, quantize="lossless", precision="exact")
    (prompt,) = random_prompts(compiled, [12])
    assert packed_names(compiled) and not packed_names(original)
    assert continuation(compiled, prompt, 4) == continuation(tiny.reference(original), prompt, 4)


@pytest.mark.parametrize("kind", ["ngram", slow("eagle3"), "dflash"])
def test_drafts_change_no_token(kind, tmp_path, device, always_packs):
    model = target("llama", num_hidden_layers=4)
    makers = {
        "eagle3": lambda: drafters.eagle3(tmp_path, eagle_aux_hidden_state_layer_ids=[1, 2, 4]),
        "dflash": lambda: drafters.dflash(tmp_path, reads=(1, 3), num_target_layers=4),
    }
    drafter = makers.get(kind, lambda: kind)()
    compiled = megac.compile(model, quantize="lossless", precision="exact", drafter=drafter, device=device)
    assert continuation(compiled, [1, 2, 3] * 4, 10) == continuation(tiny.reference(model), [1, 2, 3] * 4, 10)
    assert packed_names(compiled) and megac.last_call(compiled).rounds


def wide_llama():
    return tiny.build("llama", hidden_size=128, intermediate_size=256, num_key_value_heads=4, num_hidden_layers=3)


def test_a_matrix_that_packs_badly_stays_as_it_is(tmp_path):
    model, key = wide_llama(), "model.layers.1.mlp.up_proj.weight"
    model.get_parameter(key)[:, ::2] = 0
    model.save_pretrained(tmp_path)
    compiled = megac.compile(tmp_path, quantize="lossless", precision="exact", device="cpu")
    assert key not in packed_names(compiled) and len(packed_names(compiled)) == 3 * 7
    assert continuation(compiled, [1, 2, 3], 6) == continuation(tiny.reference(model), [1, 2, 3], 6)
    assert not packed_names(megac.compile(tiny.model("llama"), quantize="lossless")) & {"lm_head.weight"}  # too narrow


def test_a_stored_schedule_and_copies_give_the_same_tokens(tmp_path):
    model = wide_llama()
    compiled = megac.compile(model, quantize="lossless", precision="exact")
    (tmp_path / "schedule.json").write_text(serial.dumps(engine_of(compiled).schedule))
    expected = continuation(compiled, [1, 2, 3], 6)
    for other in megac.compile(model, schedule=tmp_path), copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled)):
        assert packed_names(other) == packed_names(compiled) and continuation(other, [1, 2, 3], 6) == expected
    saved = sum(2 * p.numel() - p.codes.nbytes for p in compiled.parameters() if isinstance(p, Lossless))
    assert cost.weight_bytes(engine_of(compiled).schedule) == cost.weight_bytes(tiny.lower(model).schedule) - saved


@pytest.mark.parametrize("name", ["neox", "llama-fp32"])
def test_other_dtypes_are_refused_unless_they_are_rounded_first(name, always_packs):
    with pytest.raises(megac.InputError, match=r"packs bf16 weights, and these are torch\.float"):
        megac.compile(tiny.model(name), quantize="lossless")
    assert packed_names(megac.compile(tiny.model(name), quantize="lossless", dtype="bf16"))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_the_promises_hold_on_real_weights(precision):
    name = real.smollm2_cut()
    compiled, original = megac.compile(name, quantize="lossless", precision=precision), load.load_pretrained(name, None)
    assert all(
        same_bits(compiled.get_parameter(k).dense().cpu(), original.get_parameter(k)) for k in packed_names(compiled)
    )
    prompts = [[prompt] for prompt in real.prompts(name, compiled.config.vocab_size)]
    parity = verify(compiled, [*prompts, random_prompts(compiled, [300]), random_prompts(compiled, [20] * 8)], 48)
    print(f"\nlossless: {parity}")
    assert parity.holds
