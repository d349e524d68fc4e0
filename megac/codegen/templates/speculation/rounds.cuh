// Draft, verify, accept, roll back. The first warp does this between two steps; runtime/speculation/cpu.py is the reference.
//
// A draft is kept if it is the token that the target chooses there. A draw's noise depends on the position alone, so the
// text is the same as without drafts. To roll back is only to start the next rows lower: they overwrite the caches.

struct Rounds {
  const Speculation& speculation;
  Control& control;
  const int lane;

  DEVICE const Sequence& sequence() const { return speculation.programs[PLAIN].sequences[0]; }

  // Lanes read `control` freely. Only the first writes to it, and only between two syncs.
  template <class Change> DEVICE void change(Change action) const {
    sync_warp();
    if (lane == 0) action();
    sync_warp();
  }

  // The host has worked out which length pays best at each rate of acceptance. Where none does, a drafter is tried
  // again after ever longer rests. A lookup needs no trials, since it can score its guesses for nothing.
  DEVICE void choose_length() const {
    int wanted = speculation.lengths[LEVELS * control.hits / (control.hits + control.misses + 1)];
    if (wanted) control.rest = control.pause = FIRST_PAUSE;
    else if (METHOD != LOOKUP && --control.rest < 0)
      wanted = speculation.trial, control.rest = control.pause = lesser(2 * control.pause, LONGEST_PAUSE);
    control.wanted = lesser(wanted, speculation.new_tokens - control.made - 1), control.count = 0, control.guesses = false;
  }

  DEVICE void start() const {
    const u32 newest = load_relaxed(speculation.text + speculation.length - 1);
    change([&] {
      control.tokens[0] = newest, control.length = speculation.length, control.followed = speculation.followed;
      control.hits = FIRST_HITS, control.misses = FIRST_MISSES, control.rest = control.pause = FIRST_PAUSE;
      choose_length();
    });
  }

  // The text from `place` on, which a lookup has found.
  DEVICE void copy_drafts(int place) const {
    const int count = place ? lesser(control.wanted, control.length - place) : 0;
    const u32 token = load_relaxed(speculation.text + lesser(place + lane, control.length - 1));
    if (lane < MOST_DRAFTS) control.tokens[1 + lane] = token;
    change([&] { control.wanted = control.count = count, control.guesses = place && !count; });
  }

  // The positions that the drafter must have taken to give the next draft.
  DEVICE int needed() const { return METHOD == BLOCK ? control.length - 1 : control.length + control.count - SHIFT; }

  DEVICE void plan_step() const {
    const int newest = control.length - 1, behind = needed() - control.followed;
    int program = control.count ? VERIFY : PLAIN, first = newest, rows = control.count + 1;
    if (control.count < control.wanted) {
      const bool follows = METHOD == CHAIN ? behind > 1 : METHOD == BLOCK ? behind > 0 : control.count == 0;
      program = follows ? FOLLOW : DRAFT, first = control.followed;
      rows = METHOD == BLOCK && !follows ? speculation.block_rows : lesser(behind, MOST_DRAFTS + 1);
    }
    const int place = first + lesser(lane, rows - 1) + SHIFT * (program >= FOLLOW);
    const u32 known = load_relaxed(speculation.text + lesser(place, newest));
    const u32 token = place <= newest ? known : METHOD == BLOCK && program == DRAFT ? speculation.mask_token : control.tokens[place - newest];
    if (lane <= MOST_DRAFTS) control.rows[lane] = lane < rows ? Row{token, first + lane, 0, 0, (u8)rows} : Row{0, 0, 0, (u8)lane, 0};
    change([&] { control.program = program, control.token_map = program >= FOLLOW ? speculation.token_map : nullptr; });
  }

  // A drafter's pick may be anything, even NO_DRAW, and the draft must still be a token.
  DEVICE u32 draft_in(int row) const {
    const u32 token = control.picks[row] < speculation.draft_vocabulary ? control.target_token(control.picks[row]) : 0;
    return token < VOCABULARY ? token : 0;
  }

  DEVICE void take_drafts() const {
    const int rows = control.rows[0].count;
    if (METHOD == BLOCK && control.program == DRAFT) {
      if (lane >= 1 && lane < rows) control.tokens[lane] = draft_in(lane);
      return change([&] { control.count = control.wanted; });
    }
    change([&] {
      control.followed += rows;
      if (METHOD != BLOCK && control.followed == needed()) control.tokens[++control.count] = draft_in(rows - 1);
    });
  }

  // Lane k has the target's choice after k drafts.
  DEVICE void accept() const {
    const int count = control.count, row = lesser(lane, count), length = control.length, made = control.made;
    const u32 pick = control.picks[row], token = pick < VOCABULARY ? pick : 0;
    const int offered = count + control.guesses;
    const int matched = warp_min(lane < offered && pick == control.tokens[lesser(lane + 1, MOST_DRAFTS)] ? 32 : lane);
    bool stops = pick >= VOCABULARY;
#pragma unroll 1
    for (int n = 0; n < sequence().stop_count; n++) stops |= token == load_constant(sequence().stops + n);
    const int kept = lesser(matched, count), first_stop = warp_min(stops ? lane : 32), taken = lesser(kept, first_stop) + 1;
    // A row that was drafted from a state of the drafter's own must be taken again from the target's.
    const int followed = lesser(control.followed, METHOD == STATE_CHAIN ? length - 1 : length + taken - 1);

    // Every SM writes the same text and marks, and so needs to see no other SM's writes.
    if (lane < taken) store_relaxed(speculation.text + length + lane, token);
    if (lane < taken && sequence().marks) set_bits((u32*)(sequence().marks + token), SEEN);
    if (lane < taken && block_index() == 0) {
      u32* told = speculation.programs[PLAIN].tokens + 2 * (made + lane);
      store_to_host(told, pick == NO_DRAW ? NO_DRAW : token);
      store_to_host(told + 1, followed << 4 | (lane < kept) << 3 | (lane ? 0 : count));
    }
    change([&] {
      control.tokens[0] = control.picks[taken - 1], control.length += taken, control.made += taken, control.followed = followed;
      control.stopped = first_stop <= kept || control.made == speculation.new_tokens;
      if (offered) control.hits += 256 * matched - control.hits / MEMORY, control.misses += 256 * (matched < offered) - control.misses / MEMORY;
      choose_length();
    });
  }

  DEVICE void end_step() const {
    if (control.program <= VERIFY) accept();
    else take_drafts();
    change([&] { control.steps[control.program]++, control.clock++; });
  }
};
