"""Several ranks' kernels on the host twin, whose GPUs stall at random and deliver late."""

import pytest
import torch

import megac
from megac.errors import DeviceError
from megac.runtime.kv import KVCache
from megac.runtime.request import Member, Request, Run
from megac.schedule.knobs import Variant
from tests import rows, tiny
from tests.gpu.edited import replace_once
from tests.marks import slow
from tests.ranks import threads
from tests.speculation import drafters, targets
from tests.twin import executor as twin


def executors(ranks, lowered, **options):
    return [twin.TwinExecutor(own.certified, ranks=rank, **options) for rank, own in zip(ranks, lowered, strict=True)]


def assert_alike(results):
    assert all(torch.equal(logits, results[0]) for logits in results)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("llama", 2),
        ("llama", 4),
        slow("experts", 2),
        ("experts", 4),
        ("delta", 2),
        slow("delta", 4),
        slow("state-space", 4),
        slow("neox-serial", 3),
        slow("neox", 8),
        slow("latent-groups", 2),
    ],
)
def test_every_rank_has_the_references_logits_in_the_same_bits_under_any_timing(name, count):
    ranks = threads.team(count)
    lowered = threads.lower(tiny.model(name), ranks, sms=2)
    kernels = executors(ranks, lowered)
    # A second launch has another timing, and takes the other inbox; a third takes the first again.
    runs = [
        threads.on_each(ranks, lambda _, own, run: own.check(run, [1, 2], 4).logits, lowered, kernels) for _ in "123"
    ]
    assert_alike([logits for run in runs for logits in run])


@pytest.mark.parametrize(("name", "knobs"), [("experts", {}), slow("state-space", dict(tagged=False))])
def test_mixed_rows(name, knobs):
    ranks = threads.team(2)
    lowered = threads.lower(tiny.model(name), ranks, variant=Variant(8), sms=2, **knobs)
    given = rows.mixed_steps(8, 3, 3, seed=1, within_run=name in tiny.RECURRENT_CASES)
    assert_alike(
        threads.on_each(ranks, lambda _, own, run: rows.check(own, run, given), lowered, executors(ranks, lowered))
    )


@pytest.fixture(scope="module")
def pair():
    ranks = threads.team(2)
    return ranks, threads.lower(tiny.model("llama"), ranks, sms=2)


def made(lowered, executor, new_tokens):
    member = Member(KVCache(lowered.schedule, 60, executor.device))
    with lowered.bind(executor).launch(Request([member], [[Run(0, 0, [1])]], new_tokens)) as flight:
        return [token for (token,) in flight]


@pytest.mark.parametrize("canceller", range(2))
def test_a_cancel_on_one_rank_ends_all_after_the_same_step(pair, canceller):
    ranks, lowered = pair
    kernels = executors(ranks, lowered, seed=canceller)
    start = kernels[canceller].start
    kernels[canceller].start = lambda launch, flight: (flight.cancelled.fill(1), start(launch, flight))[1]
    first, second = threads.on_each(ranks, lambda _, own, run: made(own, run, 50), lowered, kernels)
    assert first == second and 1 <= len(first) <= 2


def test_a_rank_that_never_starts_gives_the_other_an_error_and_the_next_launch_is_sound(pair, monkeypatch):
    ranks, lowered = pair
    kernels, run = executors(ranks, lowered), twin.run

    def attempt(_, own, kernel):
        try:
            return made(own, kernel, 3)
        except DeviceError as error:
            return str(error)

    before = threads.on_each(ranks, attempt, lowered, kernels)
    with monkeypatch.context() as patch:
        patch.setattr(twin, "run", lambda library, own, *others: run(library, None if own.rank else own, *others))
        error, tokens = threads.on_each(ranks, attempt, lowered, kernels)
    assert "at position 0, waiting for another rank" in error and tokens == []
    assert all(threads.on_each(ranks, attempt, lowered, kernels) == before for _ in range(2))


@pytest.mark.parametrize(
    ("old", "new"), [("store_to_rank(c.", "store_relaxed(c."), slow("load_from_rank(c.", "load_relaxed(c.")]
)
def test_the_twin_refuses_gpu_scope_between_ranks(old, new):
    ranks = threads.team(2)
    lowered = threads.lower(tiny.model("llama"), ranks, sms=2)
    kernels = executors(ranks, lowered, edit=lambda kernel: replace_once(kernel, old, new))
    with pytest.raises(twin.TwinFault, match=r"an inbox at \.gpu scope"):
        threads.on_each(ranks, lambda _, own, run: made(own, run, 1), lowered, kernels)


def compiled(monkeypatch, model, count, **options):
    monkeypatch.setattr("megac.api.CpuBackend", twin.TwinBackend)
    monkeypatch.setattr("megac.api.ranks_of", lambda rank: rank)
    ranks = threads.team(count)
    return ranks, threads.on_each(
        ranks, lambda rank: megac.compile(model, precision="exact", process_group=rank, **options)
    )


def test_ranks_with_different_seeds_take_the_first_ones_draws_from_an_odd_vocabulary(monkeypatch):
    model = tiny.build("llama", num_key_value_heads=2, num_hidden_layers=1, vocab_size=101)
    ranks, models = compiled(monkeypatch, model, 3)
    ids, settings = torch.arange(24).view(2, 12), dict(max_new_tokens=4, repetition_penalty=1.5, pad_token_id=0)
    expected = tiny.reference(model).generate(ids, attention_mask=ids >= 0, **settings)

    def generate(_, own):
        return own.generate(ids, attention_mask=ids >= 0, **settings)

    first = threads.on_each(ranks, torch.inference_mode()(generate), models)  # which makes the inboxes
    assert_alike([expected, *first, *threads.on_each(ranks, generate, models)])
    settings |= dict(do_sample=True, temperature=5.0, top_k=20)
    drawn = threads.on_each(ranks, generate, models)
    assert_alike(drawn)
    assert not torch.equal(drawn[0], expected) and megac.last_call(models[0]) is None  # it is each thread's own


@pytest.mark.parametrize("kind", ["ngram", slow("eagle3")])
def test_drafts_are_verified_across_ranks_and_a_cancel_ends_the_rounds_on_all(monkeypatch, tmp_path, kind):
    model, ids = targets.target(num_hidden_layers=4), torch.tensor([drafters.FAVOURITES * 2])
    ranks, models = compiled(monkeypatch, model, 2, drafter=drafters.named(kind, model, tmp_path))

    def generate(_, own):
        return own.generate(ids, max_new_tokens=8, **drafters.FIXED), megac.last_call(own).drafted_tokens

    tokens, drafted = zip(*threads.on_each(ranks, generate, models), strict=True)
    assert_alike([tiny.reference(model).generate(ids, max_new_tokens=8), *tokens])
    assert drafted[0] == drafted[1] > 0

    start, counts = twin.TwinSpeculator.start, []

    def cancelled(self, argument, flight):
        flight.cancelled[:] = self.inboxes.ranks.rank
        start(self, argument, flight)
        counts.append(len(list(flight)))  # this raises if a kernel has given up
        raise KeyboardInterrupt

    monkeypatch.setattr(twin.TwinSpeculator, "start", cancelled)
    with pytest.raises(KeyboardInterrupt):
        threads.on_each(ranks, generate, models)
    assert len(counts) == 2 and counts[0] == counts[1] < 7
