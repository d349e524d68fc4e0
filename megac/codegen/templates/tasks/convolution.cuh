// A short causal convolution along the sequence, with a thread for each channel.
//
// A sequence keeps the inputs of its last TAPS + LOGGED positions, as [position modulo that][channel]. So a step may start
// anywhere within the last one's run, and still finds the inputs before it.

template <class Op> DEVICE void convolution(Consumer& c, int start, int stop) {
  constexpr int PAST = Op::TAPS - 1;
#pragma unroll 1
  for (int first = start; first < stop; first += CONSUMERS) {
    const int i = lesser(first + c.thread, stop - 1);  // a thread with no channel repeats the last, and writes nothing
    const bool own = first + c.thread < stop;
    const auto kept = [&](int row, u32 position) {
      return c.sequence(row).state + Op::state(c) + position % (Op::TAPS + LOGGED) * Op::CHANNELS + i;
    };
    typename Op::Tap taps[Op::TAPS];
    typename Op::Term inputs[BATCH];
    u32 pasts[BATCH][PAST];  // of each row that starts a run, the oldest first
#pragma unroll
    for (int k = 0; k < Op::TAPS; k++) taps[k].prefetch(c, At{0, i * Op::TAPS + k});
#pragma unroll
    for (int row = 0; row < BATCH; row++) {
      inputs[row].prefetch(c, At{row, i});
#pragma unroll
      for (int k = 0; k < PAST; k++) {
        const int position = c.row(row).position - PAST + k;
        pasts[row][k] = c.advances(row) && c.row(row).first == row && position >= 0 ? load_relaxed(kept(row, position)) : 0;
      }
    }
    if (first == start) Op::wait(c);
    gather(c, inputs, [&](int row) { return At{row, i}; });
    c.mark(FED);
    float window[Op::TAPS] = {};
#pragma unroll
    for (int row = 0; row < BATCH; row++) {
#pragma unroll
      for (int k = 0; k < PAST; k++) window[k] = c.row(row).first == row ? from_bits(pasts[row][k]) : window[k + 1];
      window[PAST] = inputs[row].value(i, 0, nullptr, nullptr);
      float sum = 0;
#pragma unroll
      for (int k = 0; k < Op::TAPS; k++) sum += window[k] * taps[k].value(i * Op::TAPS + k, 0, nullptr, nullptr);
      if (own) c.publish(Op::output(At{row, i}), sum, Op::tag(c));
      if (own && c.advances(row)) store_relaxed(kept(row, c.row(row).position), to_bits(window[PAST]));
    }
  }
  c.sync();
  Op::signal(c);
}
