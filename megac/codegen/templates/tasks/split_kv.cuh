// A part of a long past, for all the query heads of a KV head.

template <class Op> DEVICE void split_kv_heads(Consumer& c, Item<Op> item, int first, Span span, bool waits) {
  typedef Heads<Op, 1> H;
  H heads(c, item.sequence, first, Past<Op>::together(first, item.end()));
  heads.each([&](int h, int d) { heads.queries[h][d].prefetch(c, heads.at(h, d)); });
  if (waits) Op::wait(c);
  gather(c, [&](auto action) { heads.each([&](int h, int d) { action(heads.queries[h][d], heads.at(h, d)); }); });
  c.mark(FED);
  float totals[H::HELD][Op::Query::TOTALS + 1] = {};
#pragma unroll
  for (int k = 0; k < Op::Query::TOTALS; k++) {
    float sums[H::HELD] = {};
    heads.each([&](int h, int d) { sums[h] += heads.has_dim(d) ? heads.queries[h][d].term(k, heads.at(h, d).i, 0, totals[h]) : 0; });
    heads.add_up(sums);
    heads.each([&](int h, int) { totals[h][k] = sums[h]; });
  }
  heads.each([&](int h, int d) {
    heads.stage(h, d, heads.queries[h][d].value(heads.at(h, d).i, 0, totals[h], nullptr));
    heads.top[h] = LOWEST, heads.sum[h] = heads.out[h][d] = 0;
  });
  c.sync();
  heads.sweep(0, span);
  const auto stamped = [&](float x) { return (u64)Op::stamp(c) << 32 | to_bits(x); };
  heads.each([&](int h, int d) {
    u64* part = heads.part(Op::output(At{item.sequence, 0}), item.part, h);
    if (heads.holds(h, d)) store_relaxed(part + 2 + heads.dim(d), stamped(heads.out[h][d]));
    if (heads.holds(h, d) && heads.dim(d) < 2) store_relaxed(part + heads.dim(d), stamped(heads.dim(d) ? heads.sum[h] : heads.top[h]));
  });
  c.sync();
}

template <class Op> DEVICE void split_kv(Consumer& c, int start, int stop) {
  bool waits = true;
#pragma unroll 1
  for (int k = start; k < stop; k++) {
    const Item<Op> item(k);
    const Past<Op> past(c, item.sequence);
#pragma unroll 1
    for (int head = item.head; item.part < past.parts && head < item.end(); head += Op::TOGETHER, waits = false)
      c.find_self(), split_kv_heads<Op>(c, item, head, past.part(item.part), waits);
  }
  if (Op::SIGNALS && waits) Op::wait(c);  // others learn from the signal what its waits stand for
  Op::signal(c);
}
