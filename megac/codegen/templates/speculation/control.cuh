// What a speculating kernel keeps from one step to the next, in shared memory behind the programs' own.
// Every SM has its own copy and works out the same from the same picks, so none of it is handed over.

struct Control {
  Watch watch;  // Its steps are numbered by the clock, with the program in the two low bits.

  // The step that runs now
  int program, clock;  // the clock counts the steps of all programs
  int steps[4];  // that each program has run
  u32 begun, drained;  // the clock's next value, once the consumers have set the step up, and once its copies have landed
  Row rows[MOST_DRAFTS + 1];
  const u32* token_map;  // from the program's vocabulary to the target's, or null if they are one
  u32 picks[MOST_DRAFTS + 1];  // for each row, in the program's vocabulary
  bool stopped;
  volatile bool cancelled;  // With several ranks, the first SM passes this on with its pick, so that all leave the same step.

  // The round. `tokens` are the text's newest, which the target has not taken yet, and then `count` drafts.
  u32 tokens[MOST_DRAFTS + 1];
  int count, wanted;
  bool guesses;  // with no drafts, tokens[1] is what the first would have been
  u32 matches[8];  // each warp's best in a lookup

  int length, made;  // of the text, and of the tokens that this launch has added to it
  int followed;  // positions that the drafter's cache holds
  int hits, misses;  // recent drafts that were kept and that were not, in 256ths
  int rest, pause;  // rounds until a drafter that does not pay is tried again, and how many it will rest after that

  DEVICE u32 target_token(u32 id) const { return token_map ? load_constant(token_map + id) : id; }
};
static_assert(sizeof(Control) <= CONTROL_BYTES, "the schedules left too little shared memory");
