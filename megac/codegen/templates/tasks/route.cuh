// The largest of a router's scores, or other values at their places; and those places.
// Warp r serves row r of the step, and holds its scores in registers.

template <class Op> DEVICE void route(Consumer& c, int, int) {
  constexpr int N = divide_up(Op::SIZE, 32);
  const auto place = [&](int n) { return At{c.warp % BATCH, lesser(32 * n + c.lane, Op::SIZE - 1)}; };
  typename Op::Score scores[N];
  typename Op::Value values[N];
#pragma unroll
  for (int n = 0; n < N; n++) scores[n].prefetch(c, place(n)), values[n].prefetch(c, place(n));
  Op::wait(c);
  if (c.warp < BATCH) {
    gather(c, [&](auto action) {
#pragma unroll
      for (int n = 0; n < N; n++) {
        action(scores[n], place(n));
        if constexpr (Op::Value::GIVEN) action(values[n], place(n));
      }
    });
  }
  if constexpr (Op::EARLY) c.sync(), Op::signal(c);
  if (c.warp < BATCH) {
    u32 ordinals[N], left[N];
#pragma unroll
    for (int n = 0; n < N; n++) left[n] = ordinals[n] = 32 * n + c.lane < Op::SIZE ? ordinal_of(scores[n].value(place(n).i, 0, nullptr, nullptr)) : 0;
    Pick own;  // lane k keeps the k-th
#pragma unroll 1
    for (int k = 0; k < Op::COUNT; k++) {
      Pick pick;
#pragma unroll
      for (int n = 0; n < N; n++) pick.ordinal = left[n] > pick.ordinal ? left[n] : pick.ordinal;
#pragma unroll
      for (int n = N - 1; n >= 0; n--) pick.id = left[n] == pick.ordinal ? 32 * n + c.lane : pick.id;
      pick.settle_in_warp();
#pragma unroll
      for (int n = 0; n < N; n++) left[n] = pick.id == 32 * n + c.lane ? 0 : left[n];
      if (c.lane == k) own = pick;
    }
    // The producers wait for these alone.
    if (c.lane < Op::COUNT) c.publish(Op::output(At{c.warp, Op::COUNT + c.lane}), own.id, Op::tag(c));
    const float top = shuffle(logit_of(own.ordinal), 0);
    float total = 0;
#pragma unroll
    for (int n = 0; n < N * Op::SOFTMAX; n++) total += ordinals[n] ? expf(logit_of(ordinals[n]) - top) : 0;
    total = lane_sum(total);
    float value = Op::SOFTMAX ? divide(expf(logit_of(own.ordinal) - top), total) : logit_of(own.ordinal);
    if constexpr (Op::Value::GIVEN) {
#pragma unroll
      for (int n = 0; n < N; n++) {
        const float offered = shuffle(values[n].value(place(n).i, 0, nullptr, nullptr), own.id % 32);
        value = own.id / 32 == n ? offered : value;
      }
    }
    if (c.lane < Op::COUNT) c.publish(Op::output(At{c.warp, c.lane}), value, Op::tag(c));
  }
  c.sync();
  if (!Op::EARLY) Op::signal(c);
}
