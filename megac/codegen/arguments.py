"""What the host and the kernels share, declared once: as ctypes for the host, and as text for the kernel."""

import ctypes
from enum import IntEnum
from functools import cache
from typing import Any

from megac.ir import block
from megac.ir.speculation import Method, Program

NO_DRAW = -2  # in place of a token, where the logits give no distribution to sample from
ANOTHER_RANK = 1  # as the halt word: another rank gave up. A place where this one did is greater, and so prevails.


class Pacing(IntEnum):
    """How a speculating kernel judges its drafts. It counts hits and misses in 256ths."""

    LEVELS = 16  # of the share of hits
    MEMORY = 8  # rounds: each takes this part off the counts
    FIRST_HITS = 512
    FIRST_MISSES = 128
    FIRST_PAUSE = 6  # rounds
    LONGEST_PAUSE = 192


_TYPES: dict[str, Any] = {
    "int": ctypes.c_int,
    "u8": ctypes.c_uint8,
    "u32": ctypes.c_uint,
    "u64": ctypes.c_uint64,
    "float": ctypes.c_float,
}


class Mark(IntEnum):
    """The sampler keeps 64 bits for each token of the vocabulary: these, and in the upper half its bias."""

    SEEN = 1  # by the repetition penalty
    BANNED = 2  # for the launch's first `banned_steps` choices
    NOT_FIRST = 4  # banned for its first choice
    SUPPRESSED = 8  # for all
    COUNTED = 16  # once for each time that it was chosen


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
    """Each line of `body` is `type name;` or `type name[count];`, and may end with a comment.

    The result is a ctypes structure, whose `declaration` is the same in C.
    """
    fields = []
    for line in body.strip().splitlines():
        kind, _, declarator = line.partition(";")[0].strip().rpartition(" ")
        field, _, count = declarator.removesuffix("]").partition("[")
        host_type = ctypes.c_void_p if kind.endswith("*") else _TYPES[kind]
        fields.append((field, host_type * int(count) if count else host_type))
    made: Any = type(name, (ctypes.Structure,), {"_fields_": fields})
    check = f'static_assert(sizeof({name}) == {ctypes.sizeof(made)}, "unlike the host\'s");'
    made.declaration, _TYPES[name] = f"struct {name} {{{body}}};\n{check}\n", made
    return made


RowArgument = _struct(
    "Row",
    """
  u32 token;
  int position;
  u8 sequence;
  u8 first;  // row of its run: a sequence's rows in a step lie side by side, at consecutive positions
  u8 count;  // of rows in that run; 0 for a dead row, which is its own first. Dead rows come last.
""",
)

SamplingArgument = _struct(
    "Sampling",
    """
  u64 seed;
  u32 first_draw;  // the number that keys the noise of the launch's first choice
  u32 draw_stride;  // and how much that of each later one adds
  float penalty;
  float frequency;
  float presence;
  float temperature;
  float top_p;
  float min_p;
  int top_k;
  int banned_steps;
""",
)

SequenceArgument = _struct(
    "Sequence",
    """
  u8* cache;
  u32* state;  // the recurrent one
  const TensorMap* maps;  // one for each of the schedule's caches
  u64* marks;  // one for each token of the vocabulary, or null
  const u64* mask;  // in the host's memory, or null: a bit for each of 32 tokens, below a number above the choice's
  const u32* stops;
  int stop_count;
  int capacity;  // of the cache, in positions; 0 for no sequence
  int shift;  // from a position to its row of the tables: 0, or less after an image that takes fewer than its tokens
  int start;  // in each step that chooses, its last row is at start + step; with drafts, the first choice's row is here
  Sampling sampling;
""",
)

Launch = _struct(
    "Launch",
    f"""
  u32* arena;
  const u64* addresses;  // of the vector weights and the tables
  const TensorMap* maps;
  u64* halt;  // RUNNING; else the complement of the earliest place at which a wait gave up, or of 0 to cancel rounds
  u32* end;  // 0; else twice the number of steps after which all SMs leave, and 1 more if the last chooses nothing
  const u32* cancel;  // in the host's memory, which is the only place where PTX lets the host write during a launch
  const Row* given;  // [given_steps, BATCH]: the rows of the steps after the first
  const u64* fed;  // by sequence: the tokens of the first step, in place of those in `rows`; or null
  u32* tokens;  // [steps - given_steps, BATCH], by sequence, in the host's memory; with drafts, each has a note
  float* logits;  // [steps, BATCH, VOCABULARY], by row; or null
  u32* timeline;  // [steps, TURNS, SMS, MOMENTS], if the kernel was generated to record one
  int given_steps;  // that choose no token, since the next step's rows are given
  int steps;
  Row rows[{max(block.BATCHES)}];  // of the first step
  Sequence sequences[{max(block.BATCHES)}];
  u64* inbox;  // with several ranks: this one's, which is all zeros
  u64* inboxes[{block.MAX_RANKS}];  // and every one's, mapped into this GPU
  int rank;
""",
)

SpeculationLaunch = _struct(
    "Speculation",
    f"""
  Launch programs[{len(Program)}];
  u32* text;  // all the sequence's tokens, with room for the new ones
  const u32* token_map;  // from the drafter's vocabulary to the target's, or null if they are one
  u32 draft_vocabulary;
  u32 mask_token;
  int block_rows;
  int ngram_size;
  int length;  // of the text. The target's cache holds all but its last token.
  int followed;  // positions that the drafter's cache holds
  int new_tokens;
  int trial;  // the length of a draft that only tests whether drafts pay again
  u8 lengths[{Pacing.LEVELS}];  // of a draft, at each level of acceptance
""",
)

DenseLaunch = _struct(
    "DenseLaunch",
    """
  const u8* codes;
  const u32* scales;
  void* values;
  u64 columns;
  u64 groups;  // a row's words of scales, or its lossless records
  u64 pieces;  // of 16 columns, one for each thread
""",
)

MultiplyLaunch = _struct(
    "MultiplyLaunch",
    """
  const u8* records;
  u64 spilled;
  const u16* x;
  u16* y;
  float* partials;  // [splits][tokens][rows]
  int tokens;
  int rows;
  int columns;
  int splits;
""",
)


@cache
def formula_launch(operands: int) -> Any:
    return _struct("FormulaLaunch", f"\n  const void* operands[{max(operands, 1)}];\n  void* output;\n")


def declarations() -> str:
    """Those of the decode kernel."""
    enums = [
        f"enum {kind.__name__} {{ {', '.join(f'{member.name} = {member.value}' for member in kind)} }};"
        for kind in (Mark, Awaited, Moment, Program, Method, Pacing)
    ]
    constants = [f"constexpr int MOMENTS = {len(Moment)};", f"constexpr u32 NO_DRAW = {NO_DRAW}u;"]
    constants.append(f"constexpr u64 ANOTHER_RANK = {ANOTHER_RANK};")
    structs = RowArgument, SamplingArgument, SequenceArgument, Launch, SpeculationLaunch
    return "\n".join([*enums, *constants, "", *(struct.declaration for struct in structs)])
