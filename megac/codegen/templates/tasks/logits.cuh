// What the head does with each logit: a sequence's bias, penalties and mask, and its SM's share of the choice.

constexpr u32 MINUS_INFINITY = 0xff800000;

// A draw's noise for one token is a function of this number in (0, 1), which is a hash.
DEVICE float uniform(const Consumer& c, int row, u32 id) {
  const Sampling& sampling = c.sequence(row).sampling;
  const u32 draw = sampling.first_draw + c.choice(row) * sampling.draw_stride;
  if constexpr (SPECULATES) id = c.control().target_token(id);  // a drafter that shares the target's noise agrees more often
  u64 x = sampling.seed + 0x9e3779b97f4a7c15 * ((u64)draw << 32 | id);  // SplitMix64
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9, x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return fminf(((u32)(x >> 32) + 0.5f) * 0x1p-32f, 0x1.fffffep-1f);
}
DEVICE float gumbel(float uniform) { return -logf(-log1pf(-uniform)); }

// When speculating, the marks have the text, and a row sees the drafts before its choice as well.
DEVICE u64 mark_with_drafts(const Consumer& c, At at, const u64* marks) {
  const Control& control = c.control();
  const u32 token = control.target_token(at.i);
  const int drafts = lesser(c.choice(at.row) - control.made, control.count);
  u64 mark = load_relaxed(marks + token);
#pragma unroll
  for (int k = 0; k < MOST_DRAFTS; k++) mark |= k < drafts && control.tokens[1 + k] == token ? SEEN : 0;
  return mark;
}

// Without drafts the host has marked all the tokens that it gave, and in a step only this thread touches this token's mark.
DEVICE float adjusted(const Consumer& c, At at, float logit) {
  const Sampling& sampling = c.sequence(at.row).sampling;
  u64* marks = c.sequence(at.row).marks;
  if (!marks) return logit;
  u64 mark = SPECULATES ? mark_with_drafts(c, at, marks) : marks[at.i];
  const int choice = c.choice(at.row);
  if (!SPECULATES && choice > 0 && at.i == c.row(at.row).token) marks[at.i] = mark = (mark | SEEN) + COUNTED;
  logit += from_bits(mark >> 32);
  if (mark & SEEN) logit = logit < 0 ? logit * sampling.penalty : divide(logit, sampling.penalty);
  if (const u32 count = (u32)mark / COUNTED) logit -= count * sampling.frequency + sampling.presence;
  const u32 bars = SUPPRESSED | (choice < sampling.banned_steps ? BANNED : 0) | (choice == 0 ? NOT_FIRST : 0);
  return mark & bars ? from_bits(MINUS_INFINITY) : logit;
}

// One thread's share of the head. `best` has its greatest logit. For a draw without a top-k, `drawn` has the token that
// Gumbel-max gives among its logits, so the sampler need not make the noise of the whole vocabulary on one SM.
template <class Op> struct Picker {
  Pick best, drawn;
  bool late = false;

  // The host makes a choice's mask from the last token, while the layers run. Each word of it says which choice it is
  // for, so there is nothing to fence. If it comes late, the launch ends with this step, which then chooses nothing.
  DEVICE bool is_allowed(const Consumer& c, At at) {
    const u64* mask = c.sequence(at.row).mask;
    if (SPECULATES || !mask || !c.advances(at.row)) return true;
    for (const u32 start = nanoseconds(); !late; late = nanoseconds() - start > MASK_PATIENCE_NS) {
      const u64 word = load_from_host(mask + at.i / 32);
      if (word >> 32 > c.choice(at.row)) return word >> at.i % 32 & 1;
    }
    set_bits(c.launch.end, 2 * (c.step + 1) + 1);
    return true;
  }

  DEVICE void take(Consumer& c, At at, float logit) {
    if (c.launch.logits) c.launch.logits[((u64)c.step * BATCH + at.row) * VOCABULARY + at.i] = logit;
    if constexpr (Op::ORDINALS) {
      const Sampling& sampling = c.sequence(at.row).sampling;
      if (c.chooses(at.row)) {
        logit = adjusted(c, at, logit);
        if (!is_allowed(c, at)) logit = from_bits(MINUS_INFINITY);
        if (sampling.temperature && !sampling.top_k) drawn.offer(ordinal_of(logit + sampling.temperature * gumbel(uniform(c, at.row, at.i))), at.i);
      }
      store_relaxed(c.launch.arena + Op::ordinals(at), ordinal_of(logit));
    }
    best.offer(ordinal_of(logit), at.i);
  }

  // The hand-over of the picks is fenced, so every SM that chooses sees the same `end`.
  DEVICE void publish(Consumer& c) {
    best.settle_in_warps<TEAM / 32>(c);
    if constexpr (Op::ORDINALS) {
      c.sync();
      drawn.settle_in_warps<TEAM / 32>(c);
      if (drawn.ordinal) best.id = drawn.id;
    }
    if (c.member() == 0) best.store(c.launch.arena + Op::output(At{c.own_row(), 2 * block_index()}));
    if (!SPECULATES && c.thread == 0 && c.shared.cancelled) set_bits(c.launch.end, 2 * (c.step + 1));
    if constexpr (SPECULATES && RANKS > 1)
      if (c.thread == 0 && c.control().cancelled) set_bits(c.launch.end, c.control().clock + 1);
    c.sync();
  }
};
