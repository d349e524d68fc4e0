"""One source for every GPU: both kinds of ring on the host twin, and NVRTC for each architecture."""

import re
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch

import megac
from megac.codegen import nvrtc, prefill, source
from megac.compiler import stored
from megac.compiler.job import Job
from megac.errors import UnsupportedModelError
from megac.ir.target import MEMORY_BYTES, TARGETS
from megac.measure.ceiling import read_source
from megac.models import load
from megac.models.load.quantised import quantised_model, uses, with_parameters
from megac.models.trace import trace
from megac.quantise.coded import MXFP4, Coded
from megac.quantise.lossless import LOSSLESS
from megac.quantise.rounding import INT4
from megac.runtime import driver
from megac.runtime.cuda import checksum_source
from megac.schedule.knobs import Variant
from tests import real, tiny
from tests.codegen import formats
from tests.gpu import memcheck
from tests.marks import slow
from tests.quantise.test_kernel import ORDERED
from tests.twin.executor import TwinBackend, TwinExecutor

ONE_OF_EACH = {target.arch: target for target in TARGETS.values()}


def shell_of(shape):
    """The first layer of each kind, and two at least, have all the ops of the whole."""
    config = load.load_config(real.SHAPES / shape)
    text = vars(config.get_text_config(decoder=True))
    kinds = text.get("layer_types") or [None] * 2
    count = text["num_hidden_layers"] = max(2, 1 + max(map(kinds.index, kinds)))
    text |= {name: given[:count] for name, given in text.items() if name.endswith("layer_types") and given}
    text |= {"num_kv_shared_layers": 0} if "num_kv_shared_layers" in text else {}
    return load.load_shell(config, None)


@cache
def graph_of(shape, quantize=None):
    shell = shell_of(shape)
    graph = trace(shell).graph
    return trace(quantised_model(shell, graph, quantize, None, torch.device("cpu"))).graph if quantize else graph


def graph_in(shape, form):
    """As in checkpoints, only experts are in MXFP4, and the head is not in activation order."""
    if form == LOSSLESS:
        return graph_of(shape, "lossless")
    shell, part = shell_of(shape), ".experts." if form == MXFP4 else ".layers."
    ways = {name: use for name, use in uses(graph_of(shape)).items() if part in name}

    def make(name, weight):
        return Coded.empty(form, ways[name], weight.shape, weight.dtype, weight.device) if name in ways else weight

    return trace(with_parameters(shell, make, ways, torch.device("cpu"))).graph


@pytest.mark.parametrize("arch", [80, 86, 89, 90, 100, 120])
@pytest.mark.slow
def test_the_kernels_compile_without_spills(arch):
    quantize = {86: "int8", 89: "int4", 90: "int4", 120: "int8"}.get(arch)
    kernel = source.render(Job(graph_of("llama-3.1-8b", quantize), ONE_OF_EACH[arch], "fast", 1 << 15).planned({}))
    for text in (kernel, read_source(), checksum_source(8), prefill.render_dense(INT4, "bfloat16")):
        compiled = nvrtc.compile_source(text, arch)
        assert compiled.local_bytes == 0 and "warning" not in compiled.log


@pytest.mark.parametrize(
    ("shape", "precision", "rows", "most_bytes"),
    [("gemma-2-2b", "fast", 8, 200), ("qwen2.5-0.5b", "fast", 8, 0), ("gemma-3-1b", "exact", 1, 200)],
)
@pytest.mark.slow
def test_attention_keeps_few_addresses_across_its_loops(shape, precision, rows, most_bytes):
    """Where the compiler hoists them, it spills several times as much."""
    certified = Job(graph_of(shape, None), TARGETS["h100"], precision, 1 << 13, Variant(rows)).planned({})
    assert nvrtc.compile_source(source.render(certified), 90).local_bytes <= most_bytes


@pytest.mark.parametrize(("arch", "rows"), [(80, 2), (86, 1), (89, 4), (90, 1), (100, 1), (120, 2)])
@pytest.mark.slow
def test_lossless_mxfp4_and_ordered_weights_compile_without_spills(arch, rows):
    target = ONE_OF_EACH[arch]
    lowered = tiny.lower(formats.all_formats(), "fast", target=target, variant=Variant(rows))
    assert {weight.format for weight in lowered.schedule.weights} == {None, LOSSLESS, MXFP4, ORDERED}
    multipliers = (prefill.Multiplier.fitting(tokens, target).render() for tokens in (16, 32, 64, 128))
    decoders = (prefill.render_dense(form, "bfloat16") for form in (LOSSLESS, MXFP4, ORDERED))
    for text in (source.render(lowered.certified), *dict.fromkeys(multipliers), *decoders):
        compiled = nvrtc.compile_source(text, arch)
        assert compiled.local_bytes == 0 and "warning" not in compiled.log


@pytest.mark.parametrize(
    ("shape", "form"), [("llama-3.1-8b", LOSSLESS), ("gpt-oss-20b", MXFP4), ("llama-3.1-8b", ORDERED)], ids=str
)
@pytest.mark.slow
def test_those_formats_do_not_spill_on_an_h100_at_real_widths(shape, form):
    certified = Job(graph_in(shape, form), TARGETS["h100"], "fast", 1 << 15).planned({})
    assert form in {weight.format for weight in certified.schedule.weights}
    assert nvrtc.compile_source(source.render(certified), 90).local_bytes == 0


@pytest.mark.slow
def test_what_memcheck_runs_of_those_formats_keeps_in_bounds_on_the_twin():
    on_twin = "cpu", replace(TARGETS["h100"], name="small", sms=3), TwinExecutor
    assert len(memcheck.coded_weights(*on_twin, TwinBackend())) == 8
    assert len(memcheck.ordered_experts(*on_twin)) == 5


def test_an_a100_holds_no_more_weights_than_its_registers_take():
    kernel = source.render(Job(graph_of("qwen3-0.6b"), TARGETS["a100"], "fast", 2048).planned({}))
    assert nvrtc.compile_source(kernel, 80).local_bytes == 0


SHAPES = sorted(path.name for path in real.SHAPES.iterdir())
WIDE = "deepseek-v2-lite", "glm-4.7-flash", "gemma-4-e4b", "gemma-4-26b-a4b"
LIKE_LLAMA_8B = "llama-3.2-1b", "llama-3.2-3b", "mistral-7b-v0.3", "qwen2.5-0.5b", "qwen3-0.6b", "tinyllama-1.1b"


@pytest.mark.parametrize("shape", [slow(shape) if shape in LIKE_LLAMA_8B else shape for shape in SHAPES])
def test_every_shape_fits_99_kib_on_few_sms_or_many(shape):
    precision, rows = ("fast", 4) if shape in WIDE else ("exact", 8)
    for quantize, target, own, variant in (
        (None, TARGETS["rtx-5090"], "fast", Variant(1, True)),
        (None, replace(TARGETS["l4"], name="a slice", sms=7), precision, Variant(8, True)),
        ("int4", TARGETS["l4"], precision, Variant(rows)),
    ):
        assert Job(graph_of(shape, quantize), target, own, 1 << 15, variant).planned({}).schedule.ring.slots >= 2


def test_eight_exact_rows_of_a_wide_head_are_refused_in_99_kib():
    job = Job(graph_of("deepseek-v2-lite"), TARGETS["l4"], "exact", 1 << 15)
    assert job.planned({}).schedule.ring.slots >= 3
    with pytest.raises(UnsupportedModelError, match=r"shared memory of l4\. .*precision="):
        replace(job, variant=Variant(8)).planned({})


@pytest.mark.parametrize(
    ("name", "precision", "knobs"),
    [
        ("llama", "fast", dict(split_above=3, split_step=16, packed=True)),
        ("odd-sizes", "exact", dict(slots=1)),
        ("wide", "exact", dict(chunk=1024)),
        ("experts", "exact", dict(quantize="int4")),
    ],
)
@pytest.mark.slow
def test_both_kinds_of_ring_give_the_same_bits(name, precision, knobs):
    runs, length = [], 20 if name == "llama" else 5
    for bulk in (True, False):
        target = replace(TARGETS["l4"], name="small", arch=90, bulk_copies=bulk)
        lowered = tiny.lowered(name, precision, target=target, sms=3, held=4, **knobs)
        executor = TwinExecutor(lowered.certified)
        runs.append(lowered.check(executor, [1, 2, 3], length, 2e-5 if precision == "exact" else 1e-2))
    assert torch.equal(runs[0].logits, runs[1].logits)
    assert lowered.decode(executor, [1, 2, 3], 60, (runs[0].tokens[3],)).tokens == runs[0].tokens[:4]


def test_an_older_gpu_gets_a_clear_error():
    with pytest.raises(megac.DeviceError, match="Tesla T4 is sm_75, and megac's kernel runs on sm_80"):
        driver._target_of(SimpleNamespace(name="Tesla T4", major=7, minor=5))


def test_an_unknown_major_version_gets_a_clear_error():
    with pytest.raises(megac.DeviceError, match=r"Next is sm_130, .* Look for a newer megac"):
        driver._target_of(SimpleNamespace(name="Next", major=13, minor=0))


@pytest.mark.parametrize("arch", [88, 107, 125])
@pytest.mark.slow
def test_a_later_minor_version_is_certified_and_compiles(arch):
    limits = dict(multi_processor_count=8, shared_memory_per_block_optin=99 << 10)
    target = driver._target_of(SimpleNamespace(name="A GPU", major=arch // 10, minor=arch % 10, **limits))
    assert (target.arch, target.bulk_copies) == (arch, arch != 88)
    compiled = nvrtc.compile_source(source.render(tiny.lowered("llama", target=target).certified), arch)
    (built,) = set(map(int, re.findall(r"for 'sm_(\d+)'", compiled.log)))
    assert built // 10 == arch // 10 and built <= arch


def test_every_target_has_its_memory():
    assert MEMORY_BYTES.keys() == TARGETS.keys()
    assert [round(MEMORY_BYTES[name] / 2**30) for name in ("rtx-4090", "h100")] == [24, 80]


def test_a_schedule_fits_its_own_gpu_and_says_why_not_another():
    schedule = tiny.lowered("llama", target=TARGETS["rtx-4090"]).schedule
    stored.check_fits(schedule, replace(TARGETS["rtx-4090"], name="NVIDIA GeForce RTX 4090"))
    with pytest.raises(megac.InputError, match=r"128 SMs of rtx-4090 .* l4 has 58"):
        stored.check_fits(schedule, TARGETS["l4"])
