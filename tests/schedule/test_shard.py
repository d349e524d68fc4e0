"""The sharding pass: what it splits, what it replicates, and that the ranks together compute the model."""

import pytest
import torch

from megac.compiler.job import Job
from megac.ir import cost
from megac.ir.graph import Delta, Format, Heads, MatVec, Sum
from megac.ir.target import TARGETS
from megac.models.load.prepare import Checkpoint
from megac.models.trace import trace
from megac.quantise.lossless import LOSSLESS
from megac.runtime.cpu import CpuExecutor
from megac.schedule.shard import shard
from tests import real, test_families, tiny
from tests.codegen import formats
from tests.marks import slow, slow_but
from tests.quantise.test_kernel import FORMATS
from tests.ranks import threads


def operations(graph, kind):
    return {node.operation for node in graph.nodes if isinstance(node.operation, kind)}


def reduced(graph):
    """The last part of the name of each module whose results the ranks add up."""
    return {node.module.rpartition(".")[2] for node in graph.nodes if getattr(node.operation, "reduced", False)}


def check(model, count, tolerance=5e-5):
    ranks = threads.team(count)
    lowered = threads.lower(model, ranks, sms=2)
    logits = threads.on_each(
        ranks, lambda rank, own: own.check(CpuExecutor(own.certified, rank), [1, 2], 5, tolerance).logits, lowered
    )
    assert all(torch.equal(own, logits[0]) for own in logits)
    return lowered[0].schedule


@pytest.mark.parametrize(("ranks", "heads", "owners"), [(2, (2, 1), [0, 1]), (4, (1, 1), [0, 0, 1, 1])])
def test_ranks_that_outnumber_the_kv_heads_share_them(ranks, heads, owners):
    graph, shares = shard(trace(tiny.model("llama")).graph, ranks)
    assert {(own.heads, own.kv_heads) for own in operations(graph, Heads)} == {heads}
    assert (shares["model.layers.0.self_attn.k_proj.weight:share0"].places[:, 0] // 16).tolist() == owners
    assert reduced(graph) == {"o_proj", "down_proj"}


def test_heads_that_do_not_divide_are_replicated_and_the_rest_overlaps():
    graph, shares = shard(trace(tiny.model("llama")).graph, 3)
    assert {own.heads for own in operations(graph, Heads)} == {4} and reduced(graph) == {"down_proj"}
    down, head = shares["model.layers.0.mlp.down_proj.weight:share0"], shares["lm_head.weight:share0"]
    assert (down.places[:, 0].tolist(), down.repeated) == ([0, 48, 80], (0, 0, 16))
    assert (head.places[:, 0].tolist(), graph.nodes[-1].size, graph.vocabulary) == ([0, 86, 170], 86, 256)


def test_a_norm_over_all_the_heads_is_reduced_and_a_router_is_replicated():
    graph, shares = shard(trace(test_families.build("olmoe")).graph, 2)
    assert reduced(graph) == {"o_proj", "experts", "q_norm", "k_norm"}
    assert Sum(32, reduced=True) in operations(graph, Sum) and not any("mlp.gate." in name for name in shares)


def test_recurrent_heads_are_split():
    graph, _ = shard(trace(tiny.model("state-space")).graph, 4)
    assert operations(graph, Delta) == {Delta(1, 1, 16, 32, False)} and "out_proj" in reduced(graph)


MODELS = [*tiny.CASES, *tiny.NEWER_CASES]


@pytest.mark.parametrize("name", slow_but(MODELS, "neox-serial", "gpt2", "sinks", "latent-groups", "short-conv"))
def test_the_ranks_compute_each_kind_of_layer(name):
    for count in 2, 3, 4:
        check(tiny.model(name), count)


@pytest.mark.parametrize("name", slow_but(test_families.FAMILIES, "olmoe", "phi3", "cohere"))
def test_the_ranks_compute_each_family(name):
    check(test_families.build(name), 2)


@pytest.mark.parametrize(
    "format",
    [*FORMATS, Format("int4", 64, True, ordered=True), Format("int8", 128, False, ordered=True), LOSSLESS],
    ids=str,
)
@pytest.mark.parametrize("count", [2, slow(3)])
def test_codes_are_split_as_they_are(format, count):
    sizes = dict(num_hidden_layers=1, num_attention_heads=12, num_key_value_heads=6, head_dim=128)
    sizes |= dict(
        num_experts=3, num_experts_per_tok=2, moe_intermediate_size=1280, shared_expert_intermediate_size=1280
    )
    model = formats.coded(tiny.build("qwen2_moe", **sizes, initializer_range=0.05), lambda _: format)
    graph = shard(trace(model).graph, count)[0]
    assert reduced(graph) == {"o_proj", "experts", "down_proj"}
    assert {graph.parameters[op.weight].format.codes for op in operations(graph, MatVec) if op.reduced} == {
        format.codes
    }
    check(model, count, tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "name", "ranks", "most"),
    [
        ("shapes", "qwen3-30b-a3b", 2, 0.51),
        ("shapes", "qwen3.5-2b", 2, 0.51),
        ("shapes", "deepseek-v2-lite", 2, 0.53),
        ("quantised", "gpt-oss-20b-mxfp4", 4, 0.26),
        ("quantised", "llama-3.1-8b-awq", 8, 0.13),
        ("quantised", "llama-3.1-8b-gptq-act-order", 2, 0.61),
    ],
)
def test_a_rank_of_a_real_shape_reads_little_more_than_its_share(folder, name, ranks, most):
    whole = Checkpoint(real.SHAPES.parent / folder / name, None, None).traced.graph
    graphs = whole, shard(whole, ranks)[0]
    before, after = (cost.weight_bytes(Job(own, TARGETS["h100"], "fast", 256).planned({}).schedule) for own in graphs)
    print(f"{name} on {ranks} ranks: {after / before:.3f}")
    assert after / before <= most
