// Elementwise work, or sums of it, that no product or attention could take in.

template <class Op> DEVICE void map_elements(Consumer& c, int start, int stop) {
#pragma unroll 1
  for (int first = start; first < stop; first += CONSUMERS) {
    const int i = first + c.thread;
    const bool own = i < stop;
    typename Op::Term terms[BATCH];
#pragma unroll
    for (int row = 0; row < BATCH; row++)
      if (own) terms[row].prefetch(c, At{row, i});
    if (first == start) Op::wait(c);
    gather(c, [&](auto action) {
#pragma unroll
      for (int row = 0; row < BATCH; row++)
        if (own) action(terms[row], At{row, i});
    });
    if (!own) continue;
#pragma unroll
    for (int row = 0; row < BATCH; row++)
      c.put<Op>(At{row, i}, terms[row].value(i, 0, nullptr, nullptr));
  }
  c.sync();
}

template <class Op> DEVICE void map_sums(Consumer& c, int start, int stop) {
  constexpr int N = lesser(divide_up(Op::WIDTH, TEAM), 16);
#pragma unroll 1
  for (int i = start; i < stop; i++) {
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < Op::WIDTH; first += N * TEAM) {
      const auto along = [&](int n) { return first + n * TEAM + c.member(); };
      const auto place = [&](int n) { return At{c.own_row(), i * Op::WIDTH + lesser(along(n), Op::WIDTH - 1)}; };
      typename Op::Term terms[N];
#pragma unroll
      for (int n = 0; n < N; n++) terms[n].prefetch(c, place(n));
      if (i == start && first == 0) Op::wait(c);
      gather(c, terms, place);
#pragma unroll
      for (int n = 0; n < N; n++) sum += along(n) < Op::WIDTH ? terms[n].value(place(n).i, 0, nullptr, nullptr) : 0;
    }
    sum = lane_sum(sum);
    float* shares = c.shared.totals[0][0] + c.warp;
    if (c.lane == 0) *shares = sum;
    c.sync();
    const At at{c.own_row(), i};
    if (c.member() == 0) {
      for (int w = 1; w < TEAM / 32; w++) sum += shares[w];
      if constexpr (Op::EXCHANGED) Exchange<Op>::send(c, at, to_bits(sum));
      else c.put<Op>(at, sum);
    }
    if constexpr (Op::EXCHANGED) {
      sum = Exchange<Op>(c, at, c.member() == 0).sum();
      if (c.member() == 0) c.put<Op>(at, sum);
    }
    c.sync();
  }
}

template <class Op> DEVICE void map(Consumer& c, int start, int stop) {
  if constexpr (Op::WIDTH == 1) map_elements<Op>(c, start, stop);
  else map_sums<Op>(c, start, stop);
  Op::signal(c);
}
