// From logits to the next token. As in torch.argmax, NaN beats every number and the lowest id wins a tie.

// An unsigned number that sorts as the logit does, and is never 0.
DEVICE u32 ordinal_of(float logit) {
  const u32 bits = logit == 0 ? 0 : to_bits(logit);
  return logit != logit ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}
DEVICE float logit_of(u32 ordinal) { return from_bits(ordinal >> 31 ? ordinal ^ 1u << 31 : ~ordinal); }

struct Pick {
  u32 ordinal = 0, id = ~0u;

  DEVICE void offer(u32 other_ordinal, u32 other_id) {
    if (other_ordinal > ordinal || (other_ordinal == ordinal && other_id < id)) ordinal = other_ordinal, id = other_id;
  }
  DEVICE void settle_in_warp() {
    const u32 top = warp_max(ordinal);
    id = warp_min(ordinal == top ? id : ~0u);
    ordinal = top;
  }
  // Leaves the best of COUNT warps with the first of them. All consumers call it.
  template <int COUNT> DEVICE void settle_in_warps(Consumer& c) {
    settle_in_warp();
    if (c.lane == 0) c.shared.best(0)[c.warp] = ordinal, c.shared.best(1)[c.warp] = id;
    c.sync();
#pragma unroll
    for (int w = 1; w < COUNT; w++)
      if (c.warp % COUNT == 0) offer(c.shared.best(0)[c.warp + w], c.shared.best(1)[c.warp + w]);
  }
  // Leaves the best of all with every consumer.
  DEVICE void settle_in_block(Consumer& c) {
    settle_in_warps<1>(c);
#pragma unroll
    for (int w = 0; w < WARPS; w++) offer(c.shared.best(0)[w], c.shared.best(1)[w]);
    c.sync();
  }
  DEVICE void store(u32* to) const { store_relaxed(to, ordinal), store_relaxed(to + 1, id); }

  // The best of COUNT stored picks, in every lane.
  template <int COUNT> static DEVICE Pick best_of(const Consumer& c, const u32* from) {
    u64 picks[divide_up(COUNT, 32)];
#pragma unroll
    for (int n = 0; n < divide_up(COUNT, 32); n++) picks[n] = load_relaxed((const u64*)from + lesser(32 * n + c.lane, COUNT - 1));
    Pick pick;
    for (const u64 other : picks) pick.offer((u32)other, other >> 32);
    pick.settle_in_warp();
    return pick;
  }
};

// Row k of the next step: as the host gave it, or else sequence k's, still without its token.
DEVICE Row next_row(const Consumer& c, int k) {
  const Sequence& sequence = c.launch.sequences[k];
  if (c.step >= c.launch.given_steps) return sequence.capacity ? Row{0, sequence.start + c.step + 1, (u8)k, (u8)k, 1} : Row{0, 0, 0, (u8)k, 0};
  const u32* words = (const u32*)(c.launch.given + c.step * BATCH + k);
  const u32 token = load_constant(words), position = load_constant(words + 1), run = load_constant(words + 2);
  return {token, (int)position, (u8)run, (u8)(run >> 8), (u8)(run >> 16)};
}

DEVICE int last_row(const Consumer& c, int sequence) {
  const Row row = c.row(c.lane % BATCH);
  return BATCH == 1 ? 0 : warp_max(row.count && row.sequence == sequence ? c.lane % BATCH : 0);
}

// When speculating, warp k only notes row k's pick. What follows from the picks is in rounds.cuh.
template <class Op> DEVICE void note_picks(Consumer& c, int, int) {
  Op::wait(c);
  bool halted = false;
  if (c.warp < BATCH) {
    halted = load_relaxed(c.launch.halt) != RUNNING;
    Pick pick = Pick::best_of<Op::COUNT>(c, c.launch.arena + Op::picks(At{c.warp, Op::SAMPLED ? 2 * c.warp : 0}));
    if constexpr (RANKS > 1) halted = agree<Op>(c, pick.id, halted ? GAVE_UP : load_relaxed(c.launch.end) == c.control().clock + 1 ? ENDS_WITHOUT_TOKENS : GOES_ON);
    if (c.lane == 0) c.control().picks[c.warp] = pick.id;
  }
  halted = sync_threads_any<CONSUMERS>(halted);
  if (c.thread == 0) c.control().stopped = halted;
  Op::signal(c);
}

// Every SM makes the same choices, so the tokens and the stop need no further hand-over. Warp k chooses for sequence k,
// from the logits of its run's last row, and lays out row k of the next step.
template <class Op> DEVICE void choose(Consumer& c, int, int) {
  const Launch& launch = c.launch;
  const int k = c.warp % BATCH, row = last_row(c, k);
  const Sequence& sequence = launch.sequences[k];
  const bool serves = c.warp < BATCH, chooses = c.step >= launch.given_steps && sequence.capacity;
  Row next = next_row(c, k);
  const u32 stop = c.lane < sequence.stop_count ? load_constant(sequence.stops + c.lane) : ~0u;
  // The producer has made all of this step's copies, but it may still read the rows in tasks that need none.
  if constexpr (BATCH > 1) c.until(COPY, 0, [&] { return load_flag(&c.shared.steps_issued) > (u32)c.step; });
  Op::wait(c);

  // An SM that gives up says so before it signals. Its picks may be garbage.
  bool halted = false, goes_on = false;
  if (serves) {
    const u64 halt = load_relaxed(launch.halt);
    u32 end = load_relaxed(launch.end);
    Pick pick = Pick::best_of<Op::COUNT>(c, launch.arena + Op::picks(At{row, Op::SAMPLED ? 2 * row : 0}));
    if constexpr (RANKS > 1) {
      const Ending own = halt != RUNNING ? GAVE_UP : end / 2 != c.step + 1 ? GOES_ON : end % 2 ? ENDS_WITHOUT_TOKENS : ENDS;
      const Ending all = agree<Op>(c, pick.id, own);
      end = all == GOES_ON ? 0 : 2 * (c.step + 1) + (all != ENDS);
    }
    halted = halt != RUNNING || end == 2 * (c.step + 1) + 1;
    if (chooses) next.token = pick.id < VOCABULARY ? pick.id : 0;
    u32 ends = next.token == stop;
    for (int n = 32 + c.lane; n < sequence.stop_count; n += 32) ends |= next.token == load_constant(sequence.stops + n);
    goes_on = !warp_max((ends && chooses) | c.shared.ended[k]);
    if (c.lane == 0) c.shared.ended[k] = !goes_on;
    if (c.lane == 0 && block_index() == 0 && !halted && chooses)
      store_to_host(launch.tokens + (c.step - launch.given_steps) * BATCH + k, Op::SAMPLED && pick.id == NO_DRAW ? NO_DRAW : next.token);
    halted |= end == 2 * (c.step + 1);
  }
  if constexpr (BATCH == 1) {
    if (c.thread == 0) c.shared.rows[0].token = next.token;
    c.stopped = sync_threads_any<CONSUMERS>(halted || (serves && !goes_on));
  } else {
    c.stopped = sync_threads_any<CONSUMERS>(halted);  // after this, no warp reads this step's rows
    if (serves && c.lane == 0) c.shared.rows[k] = next;
    c.stopped |= !sync_threads_any<CONSUMERS>(goes_on);
  }
  Op::signal(c);
}
