// The operands of a generated formula, for N consecutive elements. RUN says that they lie side by side, aligned.
//
// A formula has prefetch() for its Fixed operands, which may run before the task's wait; fetch() and
// fresh() for its Words; and value() for the result.

template <class T, int N, bool RUN> struct Fixed {
  static constexpr bool PACKED = RUN && sizeof(typename T::Bits) == 2;
  u32 raw[PACKED ? N / 2 : N];

  template <class Index> DEVICE void load(const typename T::Bits* from, int i, Index index) {
    if constexpr (PACKED) load_constant2(raw, from + index(i));
    else if constexpr (RUN) load_constant4(raw, from + index(i));
    else {
#pragma unroll
      for (int j = 0; j < N; j++) raw[j] = load_constant(from + index(i + j));
    }
  }
  DEVICE float operator[](int j) const { return RUN ? T::at(raw, j) : T::widen(raw[j]); }
};

template <int N, bool RUN> struct Words {
  u32 raw[N];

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
  DEVICE float operator[](int j) const { return from_bits(raw[j] & ~3u); }
};

// Fetches a formula's words again until all carry this round's tag.
template <class Formula> DEVICE bool refresh(const Consumer& c, Formula& formula, int i) {
  const bool fresh = formula.fresh(c);
  if (!fresh) formula.fetch(c, i);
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

// The sum of the warps' shares of a total, in a fixed order.
DEVICE float total_of(const Consumer& c, int k) {
  float total = 0;
#pragma unroll
  for (int w = 0; w < WARPS; w++) total += c.shared.totals[k][w];
  return total;
}
