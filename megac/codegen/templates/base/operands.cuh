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

// Hidden states. An earlier step of this launch may have written them, so they cannot be loaded as constants.
template <class T, int N, bool RUN> struct States {
  static constexpr bool NARROW = sizeof(typename T::Bits) == 2;
  u32 raw[NARROW && RUN ? N / 2 : N] = {};

  template <class Index> DEVICE void load(const typename T::Bits* from, int i, Index index) {
    if constexpr (NARROW && RUN) {
      const u64 four = load_relaxed((const u64*)(from + index(i)));
      raw[0] = four, raw[1] = four >> 32;
    } else if constexpr (RUN) load_relaxed4(raw, from + index(i));
    else {
#pragma unroll
      for (int j = 0; j < N; j++) raw[j] = load_relaxed(from + index(i + j));
    }
  }
  DEVICE float operator[](int j) const { return RUN ? T::at(raw, j) : T::widen(raw[j]); }
};

// Stands for a formula that an op may leave out.
struct NoFormula {
  static constexpr bool GIVEN = false;
  DEVICE void prefetch(const Consumer&, At) {}
};

// `each` calls its argument with every formula of the thread, and its place. A whole warp calls these.

// Fetches the formulas' words until all carry this round's tag. With FETCHED, they have been fetched once.
// With MANY, each poll works out their addresses anew, since those would spill if they were kept across the loop.
template <bool FETCHED = false, bool MANY = false, class Each> DEVICE void gather(Consumer& c, Each each) {
  each([&](auto& formula, At) { formula.stale = !FETCHED || !formula.fresh(c); });
  c.until(TAGS, 0, [&] {
    bool fresh = true;
    if constexpr (MANY) c.find_self();
    each([&](auto& formula, At at) { if (formula.stale) formula.fetch(c, at); });
    each([&](auto& formula, At) { fresh &= !(formula.stale = !formula.fresh(c)); });
    return fresh;
  });
}

template <class Formula, int N, class Place> DEVICE void gather(Consumer& c, Formula (&formulas)[N], Place place) {
  gather(c, [&](auto action) {
#pragma unroll
    for (int n = 0; n < N; n++) action(formulas[n], place(n));
  });
}

// In a fixed order, with a short chain.
template <int N, class Term> DEVICE float tree_sum(Term term, int first = 0) {
  if constexpr (N == 1) return term(first);
  else return tree_sum<N / 2>(term, first) + tree_sum<N - N / 2>(term, first + N / 2);
}

// A row's first `known` totals, each the sum of the warps' shares in a fixed order.
template <int N> struct Totals {
  float of[N + 1] = {};

  DEVICE Totals(const Consumer& c, int row, int known = N) {
#pragma unroll
    for (int k = 0; k < N; k++)
      if (k < known) of[k] = tree_sum<WARPS>([&](int w) { return c.shared.totals[k][row][w]; });
  }
};
