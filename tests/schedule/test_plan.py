import pytest

from megac import UnsupportedModelError
from megac.ir import cost
from megac.ir.expr import totals
from megac.ir.ops import Product
from megac.ir.target import TARGETS
from megac.schedule.knobs import Knobs, Variant
from megac.schedule.plan import plan
from tests import tiny
from tests.codegen.test_targets import graph_of


def kinds(stage):
    return [[type(op).__name__ for op in phase.ops] for phase in stage.phases]


def test_a_llama_layer_is_five_phases_in_one_loop():
    embedding, layers, head = tiny.lowered("llama").schedule.stages
    assert (kinds(embedding), kinds(head)) == ([["Map"]], [["Product"], ["Choose"]])
    assert layers.repeat == 3
    assert kinds(layers) == [["Product"] * 3, ["Attention"], ["Product"], ["Product"], ["Product"]]
    assert len(layers.phases[3].ops[0].matrices) == 2


def test_a_parallel_residual_runs_the_mlp_beside_attention():
    assert kinds(tiny.lowered("neox").schedule.stages[1]) == [
        ["Product", "Product"],
        ["Attention", "Product"],
        ["Product"],
    ]


def test_an_rms_norms_scale_comes_after_the_product():
    products = [op for _, op in tiny.lowered("llama").schedule.ops() if isinstance(op, Product)]
    assert sum(bool(totals(op.result)) for op in products) == 5
    assert not any(totals(op.input) for op in products)


def test_only_the_picks_are_fenced_unless_asked():
    def fences(schedule):
        return [wait.acquire for phase in schedule.phases() for task in phase.tasks for wait in task.waits]

    assert sum(fences(tiny.lowered("llama").schedule)) == 132
    assert all(fences(tiny.lowered("llama", tagged=False).schedule))


def test_bytes_a_token():
    lowered = tiny.lowered("llama", "fast")
    assert cost.weight_bytes(lowered.schedule) == 2 * (lowered.model.num_parameters() - 255 * 64)
    assert cost.attended_bytes(lowered.schedule, 10) == 3 * 2 * 10 * 32 * 2


def test_a_head_that_the_kernel_cannot_take_is_refused():
    with pytest.raises(UnsupportedModelError, match="self_attn has heads of size 776"):
        tiny.lower(tiny.build("llama", num_key_value_heads=2, head_dim=776))


@pytest.mark.parametrize(("name", "phases"), [("head-norms", 5), ("mixed-windows", 5), ("experts", 7)])
def test_norms_take_no_phase_and_layers_of_any_window_share_one_loop(name, phases):
    loop = tiny.lowered(name).schedule.stages[1]
    assert loop.repeat > 1 and len(loop.phases) == phases


def test_only_the_chosen_experts_are_read():
    lowered = tiny.lowered("experts")
    idle = 2 * (40 - 3) * 3 * 192 * 64 + 255 * 64
    assert cost.weight_bytes(lowered.schedule) == 2 * (lowered.model.num_parameters() - idle)
    assert not lowered.copies


def test_a_batchs_parts_take_no_more_room_than_one_sequences():
    model = tiny.build("llama", num_attention_heads=64, num_key_value_heads=1, head_dim=128, num_hidden_layers=1)
    one, eight = (tiny.lower(model, "fast", 1 << 15, variant=Variant(n), splits=128 // n).schedule for n in (1, 8))
    assert eight.arena.words < 1.2 * one.arena.words


@pytest.mark.parametrize(
    ("shape", "quantize", "queues"),
    [
        ("qwen3-8b", None, [(6, 2), (4, 2), (4, 2)]),
        ("qwen3-8b", "lossless", [(8, 3), (4, 2), (4, 2)]),
        ("qwen3-8b", "int8", [(6, 2), (2, 1), (2, 1)]),
        ("llama-3.2-1b", "lossless", [(5, 3), (3, 1), (3, 1)]),
        ("qwen2.5-0.5b", None, [(4, 2), (2, 1), (2, 1)]),
        ("olmoe-1b-7b", None, [(4, 2), (2, 0), (2, 0)]),
    ],
)
def test_the_slots_in_flight_follow_the_rows_and_the_weights(shape, quantize, queues):
    graph = graph_of(shape, quantize)
    rings = [plan(graph, TARGETS["h100"], "fast", 256, Knobs(), Variant(rows)).ring for rows in (1, 4, 8)]
    assert [(ring.in_flight, ring.ahead) for ring in rings] == queues
