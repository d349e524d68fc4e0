// The operands that a formula takes from other tasks.
//
// A formula has prefetch() for its Fixed operands, which may run before the task's wait; fetch() and
// fresh() for its Words; and value() for the result.

// RUN says that N words lie side by side, aligned. One word may stand for all the elements that a thread takes.
template <int N, bool RUN> struct Words {
  u32 raw[N] = {};

  template <class Index> DEVICE void load(const u32* from, int i, Index index) {
    if constexpr (RUN) load_relaxed4(raw, from + index(i));
    else {
#pragma unroll
      for (int j = 0; j < N; j++) raw[j] = load_relaxed(from + index(i + j));
    }
  }
  DEVICE bool tagged(u32 tag) const {
    u32 differences = 0;
#pragma unroll
    for (int j = 0; j < N; j++) differences |= raw[j] ^ tag;
    return !(differences & 3);
  }
  DEVICE float operator[](int j) const { return from_bits(raw[j % N] & ~3u); }
};

// Fetches a formula's words again until all carry this round's tag.
template <class Formula> DEVICE bool refresh(const Consumer& c, Formula& formula, At at) {
  const bool fresh = formula.fresh(c);
  if (!fresh) formula.fetch(c, at);
  return fresh;
}

template <class Formula, int N, class Place> DEVICE void gather(Consumer& c, Formula (&formulas)[N], Place place) {
#pragma unroll
  for (int n = 0; n < N; n++) formulas[n].fetch(c, place(n));
  c.until(TAGS, 0, [&] {
    bool fresh[N], all = true;
#pragma unroll
    for (int n = 0; n < N; n++) all &= fresh[n] = formulas[n].fresh(c);
    if (all) return true;
#pragma unroll
    for (int n = 0; n < N; n++)
      if (!fresh[n]) formulas[n].fetch(c, place(n));
    return false;
  });
}

// A sequence's first `known` totals, each the sum of the warps' shares in a fixed order.
template <int N> struct Totals {
  float of[N + 1] = {};

  DEVICE Totals(const Consumer& c, int sequence, int known = N) {
#pragma unroll
    for (int k = 0; k < N * WARPS; k++)
      if (k / WARPS < known) of[k / WARPS] += c.shared.totals[k / WARPS][sequence][k % WARPS];
  }
};
