"""Mutations of recurrent ops, and of what differs from pass to pass: skips, slices, and the layers of a cache."""

from dataclasses import replace

from megac.ir.expr import Load, rewrite
from megac.ir.ops import Attention, Convolution, Recurrence, formulas, operands
from tests.oracle.edit import ops_of, with_op, with_phases
from tests.oracle.mutations.pick import change_op


def _some_recurrent(schedule, rng):
    return rng.choice(ops_of(schedule, Convolution | Recurrence))


def move_state(schedule, rng):
    """Onto another pass's or op's, a little way, or away altogether."""
    (place, op), (_, other) = _some_recurrent(schedule, rng), _some_recurrent(schedule, rng)
    offsets = list(op.offsets)
    if offsets:
        k = rng.randrange(len(offsets))
        offsets[k : k + 1] = rng.choice(([offsets[k] + rng.choice((-4, -1, 1, 4))], other.offsets[-1:], []))
    return with_op(schedule, place, op, offsets=tuple(offsets))


def resize_state(schedule, rng):
    return replace(schedule, recurrent=schedule.recurrent + rng.choice((-4, -1, 4)))


def reshape_recurrent(schedule, rng):
    place, op = _some_recurrent(schedule, rng)
    if isinstance(op, Convolution):
        return change_op(schedule, rng, place, op, taps=max(1, op.taps + rng.choice((-1, 1))))
    field = rng.choice(("groups", "key_size", "value_size"))
    changed = max(1, getattr(op.shape, field) + rng.choice((-4, -1, 1, 4)))
    return change_op(schedule, rng, place, op, shape=replace(op.shape, **{field: changed}))


def flip_skip(schedule, rng):
    phases, repeats = schedule.phases(), [stage.repeat for stage in schedule.stages for _ in stage.phases]
    (place,) = rng.choices(range(len(phases)), [repeat**2 for repeat in repeats])
    skips = set(phases[place].skips) ^ {rng.randrange(max(1, repeats[place]))}
    phases[place] = replace(phases[place], skips=tuple(sorted(skips)))
    return with_phases(schedule, phases)


def shift_slice(schedule, rng):
    """One pass takes a buffer's words from further on."""
    repeats = [stage.repeat for stage in schedule.stages for _ in stage.phases]
    found = [(k, op, x) for k, op in ops_of(schedule, object) for x in operands(op) if x.space == "buffer"]
    if not found:
        return schedule
    place, op, load = rng.choices(found, [1 + 20 * bool(load.shifts) + repeats[k] for k, _, load in found])[0]
    shifts = list(load.shifts or (0,) * max(1, repeats[place]))
    shifts[rng.randrange(len(shifts))] += rng.choice((1, 1, 2, 16))

    def leaf(expr):
        return replace(expr, shifts=tuple(shifts)) if isinstance(expr, Load) and expr == load else expr

    return change_op(schedule, rng, place, op, **{name: rewrite(expr, leaf) for name, expr in formulas(op).items()})


def relayer_cache(schedule, rng):
    if not (found := [(place, op) for place, op in ops_of(schedule, Attention) if op.layers]):
        return schedule
    place, op = rng.choice(found)
    layers = list(op.layers)
    layers[rng.randrange(len(layers))] += rng.choice((-1, 1))
    return with_op(schedule, place, op, layers=tuple(layers))


RECURRENT_FORM = (move_state, move_state, resize_state, reshape_recurrent)
BY_PASS = (flip_skip, flip_skip, flip_skip, shift_slice, relayer_cache)
