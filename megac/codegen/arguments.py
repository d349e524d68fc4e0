"""What the host and the decode kernel share, declared once: as ctypes for the host, and as text for the kernel."""

import ctypes
from enum import IntEnum
from typing import Any

from megac.ir import block

NO_DRAW = -2  # in place of a token, where the logits give no distribution to sample from

_TYPES: dict[str, Any] = {"int": ctypes.c_int, "u32": ctypes.c_uint, "u64": ctypes.c_uint64, "float": ctypes.c_float}
_DECLARATIONS: list[str] = []


class Mark(IntEnum):
    """The bits of the byte that the sampler keeps for each token of the vocabulary."""

    SEEN = 1
    BANNED = 2


class Awaited(IntEnum):
    """What a thread was waiting for when it gave up."""

    COUNTER = 0
    TAGS = 1
    COPY = 2
    ROUTE = 3


class Moment(IntEnum):
    """What a timeline holds for each SM in each phase."""

    BEGUN = 0
    READY = 1  # its counters have arrived
    FED = 2  # its inputs have too
    DONE = 3
    ISSUING = 4  # the producer has come to the task
    ISSUED = 5
    STARVED = 6  # for how long the consumers waited for the ring
    BLOCKED = 7  # for how long the producer waited for the consumers


def _struct(name: str, body: str) -> Any:
    """Each line of `body` is `type name;` or `type name[count];`, and may end with a comment."""
    fields = []
    for line in body.strip().splitlines():
        kind, _, declarator = line.partition(";")[0].strip().rpartition(" ")
        field, _, count = declarator.removesuffix("]").partition("[")
        host_type = ctypes.c_void_p if kind.endswith("*") else _TYPES[kind]
        fields.append((field, host_type * int(count) if count else host_type))
    _TYPES[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
    size = ctypes.sizeof(_TYPES[name])
    _DECLARATIONS.append(f'struct {name} {{{body}}};\nstatic_assert(sizeof({name}) == {size}, "unlike the host\'s");\n')
    return _TYPES[name]


SequenceArgument = _struct(
    "Sequence",
    """
  u8* cache;
  const TensorMap* maps;  // one for each of the schedule's caches
  u8* marks;  // one for each token of the vocabulary, or null
  int capacity;  // of the cache, in positions; 0 for a sequence that only fills the batch
  int start;  // the position of the first step
  u32 token;
  u32 finished;
""",
)

SamplingArgument = _struct(
    "Sampling",
    """
  u64 seed;
  float penalty;
  float temperature;
  float top_p;
  float min_p;
  int top_k;
  int banned_steps;
""",
)

Launch = _struct(
    "Launch",
    f"""
  u32* arena;
  const u64* addresses;  // of the vector weights and the tables
  const TensorMap* maps;
  u64* halt;  // RUNNING; else the complement of the earliest place at which a wait gave up, or of 0 once cancelled
  const u32* cancel;  // in the host's memory, which is the only place where PTX lets the host write during a launch
  const u32* stops;
  const u32* given;  // [given_steps, BATCH]: tokens to take in place of the chosen ones
  u32* tokens;  // [steps, BATCH], in the host's memory
  float* logits;  // [steps, BATCH, VOCABULARY], or null
  u32* timeline;  // [steps, TURNS, SMS, MOMENTS], if the kernel was generated to record one
  int stop_count;
  int given_steps;
  int steps;
  Sampling sampling;
  Sequence sequences[{max(block.BATCHES)}];
""",
)


def declarations() -> str:
    enums = [
        f"enum {kind.__name__} {{ {', '.join(f'{member.name} = {member.value}' for member in kind)} }};"
        for kind in (Mark, Awaited, Moment)
    ]
    constants = [f"constexpr int MOMENTS = {len(Moment)};", f"constexpr u32 NO_DRAW = {NO_DRAW}u;"]
    return "\n".join([*enums, *constants, "", *_DECLARATIONS])
