// Elementwise work, or sums of it, that no product or attention could take in.

template <class Op> DEVICE void map_elements(Consumer& c, int start, int stop) {
#pragma unroll 1
  for (int first = start; first < stop; first += CONSUMERS) {
    const int i = first + c.thread;
    typename Op::Term term[1];
    if (i < stop) term[0].prefetch(c, i);
    if (first == start) Op::wait(c);
    if (i >= stop) continue;
    gather(c, term, [&](int) { return i; });
    c.publish(Op::OUTPUT + i, term[0].value(i, 0, nullptr, nullptr), Op::tag(c));
  }
  c.sync();
}

template <class Op> DEVICE void map_sums(Consumer& c, int start, int stop) {
  constexpr int N = lesser(divide_up(Op::WIDTH, CONSUMERS), 16);
#pragma unroll 1
  for (int i = start; i < stop; i++) {
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < Op::WIDTH; first += N * CONSUMERS) {
      const auto along = [&](int n) { return first + n * CONSUMERS + c.thread; };
      const auto place = [&](int n) { return i * Op::WIDTH + lesser(along(n), Op::WIDTH - 1); };
      typename Op::Term terms[N];
#pragma unroll
      for (int n = 0; n < N; n++) terms[n].prefetch(c, place(n));
      if (i == start && first == 0) Op::wait(c);
      gather(c, terms, place);
#pragma unroll
      for (int n = 0; n < N; n++) sum += along(n) < Op::WIDTH ? terms[n].value(place(n), 0, nullptr, nullptr) : 0;
    }
    sum = lane_sum(sum);
    if (c.lane == 0) c.shared.totals[0][c.warp] = sum;
    c.sync();
    if (c.thread == 0) c.publish(Op::OUTPUT + i, total_of(c, 0), Op::tag(c));
    c.sync();
  }
}

template <class Op> DEVICE void map(Consumer& c, int start, int stop) {
  if constexpr (Op::WIDTH == 1) map_elements<Op>(c, start, stop);
  else map_sums<Op>(c, start, stop);
  Op::signal(c);
}
