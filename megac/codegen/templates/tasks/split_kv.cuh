// One split of a long past, for an item's query heads and all the rows of a bundle.

// Computes N of the queries that a thread holds, from its `from`-th on, and lays them out for the sweep.
template <class Op, int N, class H> DEVICE void stage_queries(Consumer& c, H& heads, int from, bool waits) {
  typename Op::Query queries[N][H::DIMS];
  const auto each = [&](auto action) {
#pragma unroll
    for (int k = 0; k < N * H::DIMS; k++) {
      const int n = k / H::DIMS, d = k % H::DIMS;
      if (n == 0 || heads.in_use(from + n)) action(queries[n][d], heads.at(from + n, d), n, d);
    }
  };
  each([&](auto& query, At at, int, int) { query.prefetch(c, at); });
  if (waits) Op::wait(c);
  gather(c, [&](auto action) { each([&](auto& query, At at, int, int) { action(query, at); }); });
  c.mark(FED);
  float totals[N][Op::Query::TOTALS + 1] = {};
#pragma unroll
  for (int k = 0; k < Op::Query::TOTALS; k++) {
    float sums[N] = {};
    each([&](auto& query, At at, int n, int d) { sums[n] += heads.has_dim(d) ? query.term(k, at.i, 0, totals[n]) : 0; });
    heads.add_up(sums);
    each([&](auto&, At, int n, int) { totals[n][k] = sums[n]; });
  }
  each([&](auto& query, At at, int n, int d) { heads.stage(from + n, d, query.value(at.i, 0, totals[n], nullptr)); });
}

template <class Op> DEVICE void split_kv_heads(Consumer& c, const Item<Op>& item, int first, bool waits) {
  typedef Heads<Op, 1, Op::BUNDLE> H;
  H heads(c, item.past.lead, item.past.rows, first, Past<Op>::together(first, item.end()));
  constexpr int N = Op::BUNDLE == 1 ? H::HELD : lesser(H::HELD, greater(1, 8 / H::DIMS));  // the operands of more would spill
#pragma unroll 1
  for (int from = 0; from < H::HELD && heads.in_use(from); from += N) stage_queries<Op, N>(c, heads, from, waits && from == 0);
#pragma unroll
  for (int k = 0; k < H::HELD * H::DIMS; k++) heads.top[k / H::DIMS] = LOWEST, heads.sum[k / H::DIMS] = heads.out[k / H::DIMS][k % H::DIMS] = 0;
  c.sync();
  heads.sweep(0, item.past.split(item.split), item.past.window_start());
  const auto stamped = [&](float x) { return (u64)Op::stamp(c) << 32 | to_bits(x); };
  heads.each([&](int h, int d) {
    u64* partial = heads.partial(Op::output(At{0, 0}), item.past.lead, item.split, h);
    if (heads.holds(h, d)) store_relaxed(partial + 2 + heads.dim(d), stamped(heads.out[h][d]));
    if (heads.holds(h, d) && heads.dim(d) < 2) store_relaxed(partial + heads.dim(d), stamped(heads.dim(d) ? heads.sum[h] : heads.top[h]));
  });
  c.sync();
}

template <class Op> DEVICE void split_kv(Consumer& c, int start, int stop) {
  bool waits = true;
#pragma unroll 1
  for (int k = start; k < stop; k++) {
    const Item<Op> item(c, k);
#pragma unroll 1
    for (int head = item.head; item.active() && head < item.end(); head += Op::TOGETHER, waits = false)
      c.find_self(), split_kv_heads<Op>(c, item, head, waits);
  }
  if (Op::SIGNALS && waits) Op::wait(c);  // others learn from the signal what its waits stand for
  Op::signal(c);
}
