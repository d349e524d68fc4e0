// An operand that nothing writes during the launch, for N consecutive elements of a formula.
// RUN says that they lie side by side, aligned.

template <class T, int N, bool RUN> struct Fixed {
  static constexpr bool PACKED = RUN && sizeof(typename T::Bits) == 2;
  u32 raw[PACKED ? N / 2 : N] = {};  // or a thread that skips the load holds these registers through the whole kernel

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

// The same elements of a row that is known only once the formula is evaluated. Its number is clamped, since in a
// dead row, or after a wait that gave up, it may be anything.
template <class T, int N, bool RUN> struct AnyRow {
  const typename T::Bits* in_first_row[RUN ? 1 : N] = {};

  template <class Index> DEVICE void load(const typename T::Bits* from, int i, Index index) {
#pragma unroll
    for (int j = 0; j < (RUN ? 1 : N); j++) in_first_row[j] = from + index(i + j);
  }
  DEVICE float at(float number, int rows, u64 width, int j) const {
    const int row = (int)fminf(fmaxf(number, 0), rows - 1);
    return T::widen(load_constant((RUN ? in_first_row[0] + j : in_first_row[j]) + row * width));
  }
  DEVICE float operator[](int j) const { return at(0, 1, 0, j); }
};
