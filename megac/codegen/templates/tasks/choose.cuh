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
    if (c.lane == 0) c.shared.best[0][c.warp] = ordinal, c.shared.best[1][c.warp] = id;
    c.sync();
#pragma unroll
    for (int w = 1; w < COUNT; w++)
      if (c.warp % COUNT == 0) offer(c.shared.best[0][c.warp + w], c.shared.best[1][c.warp + w]);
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

// The repetition penalty and the ban on early stops. Only this thread ever touches this token's mark.
DEVICE float adjusted(const Consumer& c, At at, float logit) {
  const Sampling& sampling = c.launch.sampling;
  u8* marks = c.launch.sequences[at.sequence].marks;
  if (!marks) return logit;
  u8 mark = marks[at.i];
  if (at.i == c.shared.tokens[at.sequence]) marks[at.i] = mark |= SEEN;
  if (mark & SEEN) logit = logit < 0 ? logit * sampling.penalty : divide(logit, sampling.penalty);
  return mark & BANNED && c.step < sampling.banned_steps ? from_bits(0xff800000) : logit;
}

template <class Op> DEVICE void take_logit(Consumer& c, Pick& pick, At at, float logit) {
  if (c.launch.logits) c.launch.logits[((u64)c.step * BATCH + at.sequence) * VOCABULARY + at.i] = logit;
  const u32 ordinal = ordinal_of(Op::ORDINALS ? adjusted(c, at, logit) : logit);
  if constexpr (Op::ORDINALS) store_relaxed(c.launch.arena + Op::ordinals(at), ordinal);
  pick.offer(ordinal, at.i);
}

template <class Op> DEVICE void publish_pick(Consumer& c, Pick pick) {
  pick.settle_in_warps<TEAM / 32>(c);
  if (c.member() == 0) pick.store(c.launch.arena + Op::output(At{c.sequence(), 2 * block_index()}));
  c.sync();
}

// Every SM makes the same choices, a warp for each sequence, so the tokens and the stop need no further hand-over.
template <class Op> DEVICE void choose(Consumer& c, int, int) {
  const Launch& launch = c.launch;
  const int sequence = c.warp;
  const bool chooses = sequence < BATCH, given = c.step < launch.given_steps;
  u32 token = chooses && given ? load_constant(launch.given + c.step * BATCH + sequence) : 0;
  const u32 stop = c.lane < launch.stop_count ? load_constant(launch.stops + c.lane) : ~0u;
  Op::wait(c);

  // An SM that gives up says so before it signals. Its picks may be garbage.
  bool halted = c.gave_up || c.ring_failed, goes_on = false;
  if (chooses) {
    const u64 halt = load_relaxed(launch.halt);
    const Pick pick = Pick::best_of<Op::COUNT>(c, launch.arena + Op::picks(At{sequence, Op::SAMPLED ? 2 * sequence : 0}));
    halted |= halt != RUNNING;
    if (!given) token = pick.id < VOCABULARY ? pick.id : 0;
    u32 ends = token == stop;
    for (int k = 32 + c.lane; k < launch.stop_count; k += 32) ends |= token == load_constant(launch.stops + k);
    goes_on = !warp_max((ends && !given) | c.shared.ended[sequence]);
    if (c.lane == 0) c.shared.tokens[sequence] = token, c.shared.ended[sequence] = !goes_on;
    if (c.lane == 0 && block_index() == 0 && !halted && launch.sequences[sequence].capacity)
      store_to_host(launch.tokens + c.step * BATCH + sequence, Op::SAMPLED && !given && pick.id == NO_DRAW ? NO_DRAW : token);
  }
  if constexpr (BATCH == 1) c.stopped = sync_threads_any<CONSUMERS>(halted || (chooses && !goes_on));
  else c.stopped = sync_threads_any<CONSUMERS>(halted) | !sync_threads_any<CONSUMERS>(goes_on);
  Op::signal(c);
}
