"""The oracle on the schedules that the scheduler makes."""

from dataclasses import replace

import pytest

from megac.schedule.knobs import Variant
from megac.validator.certify import validate
from tests.oracle.accesses import kernel_of
from tests.oracle.edit import FORMATS, LOSSLESS, MXFP4, ORDERED, declared, quantised, with_tasks
from tests.oracle.explore import Effort, judge
from tests.oracle.lowerings import BUNDLES, MIXTURES, MODELS, PLAIN, RANKS, TURNED, lowering


@pytest.mark.parametrize("knobs", TURNED, ids=["early", "unfused"])
@pytest.mark.parametrize("name", ["llama", "mixed-windows", "shared-expert"])
def test_passes_a_real_lowering_with_split_kvs(name, knobs):
    schedule = lowering(name, 3, True, **knobs)
    assert schedule.split_kvs() and judge(schedule).kind is None


@pytest.mark.parametrize(("batch", "bundle"), BUNDLES)
@pytest.mark.parametrize("name", ["llama", "mixed-windows"])
def test_passes_a_real_lowering_with_bundles(name, batch, bundle):
    schedule = lowering(name, 3, True, None, Variant(batch), bundle=bundle, split_step=16, splits=2)
    assert {op.bundle for op in schedule.split_kvs().values()} == {bundle}
    assert judge(schedule, Effort(states=0, random_runs=1)).kind is None
    assert_declares_what_the_oracle_derives(schedule)


@pytest.mark.parametrize("form", FORMATS, ids=str)
@pytest.mark.parametrize("name", ["llama", "shared-expert"])
def test_passes_a_real_quantised_lowering(name, form):
    schedule = lowering(name, 3, True, 1, PLAIN, form)
    assert form in {weight.format for weight in quantised(schedule)} and judge(schedule).kind is None


@pytest.mark.parametrize("form", [LOSSLESS, MXFP4, ORDERED], ids=str)
@pytest.mark.parametrize("name", ["wide", "experts"])
def test_passes_real_codes_with_several_rows(name, form):
    schedule = lowering(name, 3, True, 1, Variant(4), form, chunk=1024)
    assert form in {weight.format for weight in quantised(schedule)}
    assert not validate(schedule) and judge(schedule, Effort(states=0, random_runs=1)).kind is None


@pytest.mark.parametrize("name", MIXTURES)
def test_a_real_mixture_needs_its_leads(name):
    schedule = with_tasks(lowering(name, 3, False), None, lambda task: replace(task, lead=()))
    assert judge(schedule).kind == "stale-route"


@pytest.mark.parametrize("tagged", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_passes_a_real_lowering(name, tagged):
    assert judge(lowering(name, 2, tagged), Effort(states=20_000)).exhaustive
    assert judge(lowering(name, 5, tagged)).kind is None


@pytest.mark.parametrize("variant", [Variant(1, True), Variant(2, False), Variant(8, True)], ids=str)
@pytest.mark.parametrize("name", ["llama", "wide-neox", "shared-expert"])
def test_passes_a_real_batch_or_sampler(name, variant):
    assert judge(lowering(name, 2, True, None, variant), Effort(states=20_000)).exhaustive
    assert judge(lowering(name, 5, False, None, variant)).kind is None


@pytest.mark.parametrize("variant", [PLAIN, Variant(8, True)], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_derives_the_regions_that_the_scheduler_declares(name, variant):
    assert_declares_what_the_oracle_derives(lowering(name, 5, True, None, variant))


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("name", MODELS)
def test_passes_a_real_sharded_lowering(name, ranks):
    schedule = lowering(name, 3, True, None, Variant(2, True), ranks=ranks)
    assert schedule.ranks == ranks and not validate(schedule)
    assert judge(schedule, Effort(states=0, random_runs=1)).kind is None
    assert_declares_what_the_oracle_derives(schedule)


@pytest.mark.parametrize("tagged", [True, False])
@pytest.mark.parametrize("name", ["llama", "neox"])
def test_proves_a_real_lowering_on_two_ranks(name, tagged):
    assert judge(lowering(name, 2, tagged, 1, ranks=2), Effort(states=20_000)).exhaustive


def assert_declares_what_the_oracle_derives(schedule):
    for real in schedule.phases():
        assert tuple(declared(real.ops[t.op], t, kernel_of(schedule)) for t in real.tasks) == real.tasks
