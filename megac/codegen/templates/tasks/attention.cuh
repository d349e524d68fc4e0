// Attention for a range of query heads, with a team for each row of the step. A row takes its own position; then its
// run's earlier rows, from shared memory; then the cache below the run, from the ring or from a split-KV op's partials.

template <class Op> struct Attender : Heads<Op, BATCH, 1> {
  typedef Heads<Op, BATCH, 1> H;
  typedef typename Op::Cached T;
  static constexpr int SIZE = H::SIZE, DIMS = H::DIMS, HELD = H::HELD;
  static constexpr int MOST_WORDS = Op::WIDE ? 27 : Op::BUNDLE == 1 ? 17 : 32;  // of partials, that a thread can hold without spilling
  static constexpr bool ALWAYS_SPLIT = Op::SPLITS > 0 && Op::SPLIT_ABOVE == 0;
  using H::at, H::c, H::each, H::first_row, H::has_dim, H::out, H::room, H::sum, H::top;

  const Past<Op> past;
  typename Op::Sink sinks[HELD];

  DEVICE Attender(Consumer& c, int first, int count) : H(c, c.own_row(), 1, first, count), past(c, c.own_row()) {}

  DEVICE At kv(int d) const { return {first_row, H::first / Past<Op>::GROUP * SIZE + H::safe_dim(d)}; }

  // Every task keeps the step's keys and values for itself. The one with a KV head's first query head appends them.
  DEVICE void append(int d, typename T::Bits key, typename T::Bits value) const {
    if (H::place(0) || !has_dim(d)) return;
    if constexpr (BATCH > 1) room.fresh[first_row][0][H::dim(d)] = key, room.fresh[first_row][1][H::dim(d)] = value;
    if (H::first % Past<Op>::GROUP || !c.row(first_row).count) return;
    const Sequence& own = c.sequence(first_row);
    const u64 head_items = (u64)own.capacity * SIZE;
    auto* to = (typename T::Bits*)(own.cache + (u64)own.capacity * Op::CACHE_OFFSET);
    to += (Past<Op>::SIDES * Op::layer(c) * Op::KV_HEADS + H::first / Past<Op>::GROUP) * head_items + (past.stop + past.earlier) * SIZE + H::dim(d);
    store_relaxed(to, key);
    if constexpr (!Op::LATENT) store_relaxed(to + Op::KV_HEADS * head_items, value);
  }

  // Starts the softmax with this position. Each head's threads compute the key and the value for themselves.
  DEVICE void take_current(bool waits) {
    typename Op::Query queries[HELD][DIMS];
    typename Op::Key keys[DIMS];
    typename Op::Value values[DIMS];
    const auto each_formula = [&](auto action) {
      each([&](int h, int d) {
        action(queries[h][d], at(h, d), h, d);
        if (h == 0) action(keys[d], kv(d), HELD, d), action(values[d], kv(d), HELD + 1, d);
      });
    };
    each_formula([&](auto& formula, At at, int, int) { formula.prefetch(c, at); });
    each([&](int h, int d) { if (d == 0) sinks[h].prefetch(c, At{0, H::first + H::head(h)}); });
    if (waits) Op::wait(c);
    gather<false, (BATCH > 1 && DIMS > 4)>(c, [&](auto action) { each_formula([&](auto& formula, At at, int, int) { action(formula, at); }); });
    c.mark(FED);
    // Sums over the head, such as a norm's: the k-th of every formula at a time.
    constexpr int LEVELS = greater(Op::Query::TOTALS, greater(Op::Key::TOTALS, Op::Value::TOTALS));
    float totals[HELD + 2][LEVELS + 1] = {};
#pragma unroll
    for (int k = 0; k < LEVELS; k++) {
      float sums[HELD + 2] = {};
      each_formula([&](auto& formula, At at, int row, int d) { sums[row] += has_dim(d) ? formula.term(k, at.i, 0, totals[row]) : 0; });
      H::add_up(sums);
      each_formula([&](auto&, At, int row, int) { totals[row][k] = sums[row]; });
    }
    float dots[HELD] = {};
    each([&](int h, int d) {
      const float query = queries[h][d].value(at(h, d).i, 0, totals[h], nullptr);
      const auto key = T::narrow(keys[d].value(kv(d).i, 0, totals[HELD], nullptr));
      const auto value = Op::LATENT ? key : T::narrow(values[d].value(kv(d).i, 0, totals[HELD + 1], nullptr));
      H::stage(h, d, query);
      dots[h] += has_dim(d) ? query * T::widen(key) : 0, out[h][d] = T::widen(value);
      if (h == 0) append(d, key, value);
    });
    H::add_up(dots);
    each([&](int h, int) { top[h] = scaled_score<Op>(dots[h]), sum[h] = 1; });
  }

  // The causal triangle: the `count` rows before this one; or else all the run's others, going round from its first row to its
  // last. Each warp takes whole dot products, with the staged query.
  DEVICE void take_earlier_rows(int count) {
    const auto earlier = [&](int n) -> auto& {
      const int back = lesser(n + 1, count);
      return room.fresh[first_row - back + (!Op::CAUSAL && back > (int)past.earlier ? count + 1 : 0)];
    };
#pragma unroll
    for (int h = 0; h < HELD; h++) {
      float scores[BATCH - 1] = {}, new_top = top[h];
#pragma unroll
      for (int first = 0; first < SIZE; first += 32) {
        const int dim = lesser(first + c.lane, SIZE - 1);
        float query = 0;
#pragma unroll
        for (int part = 0; part < H::F::PARTS; part++) query += H::F::T::widen(room.queries[first_row][part][H::head(h)][dim]);
#pragma unroll
        for (int n = 0; n < BATCH - 1; n++) scores[n] += first + c.lane < SIZE ? query * T::widen(earlier(n)[0][dim]) : 0;
      }
#pragma unroll
      for (int n = 0; n < BATCH - 1; n++) scores[n] = scaled_score<Op>(lane_sum(scores[n])), new_top = fmaxf(new_top, scores[n]);
      H::raise_top(h, new_top);
#pragma unroll
      for (int n = 0; n < BATCH - 1; n++) {
        const float weight = n < count ? softmax_weight(scores[n], new_top) : 0;
        sum[h] += weight;
#pragma unroll
        for (int d = 0; d < DIMS; d++) out[h][d] += weight * T::widen(earlier(n)[1][H::safe_dim(d)]);
      }
    }
  }

  // Takes in the partials of N splits from `first` on. Lane k reads the top and the sum of the k-th, and every lane its own values.
  template <int N> DEVICE void merge_partials(int first) {
    const int count = lesser(N, past.splits - first), word = Op::partials(At{0, 0});
    u64 scales[HELD][2], values[HELD][DIMS][N] = {};
    // Past the last split, the last is read again and gets no share. With bundles N may be far too many, so it is not read.
    const auto each_word = [&](auto action) {
      each([&](int h, int d) {
#pragma unroll
        for (int j = 0; j < 2 * (d == 0); j++) action(scales[h][j], H::partial(word, past.lead, first + lesser(c.lane, count - 1), h) + j);
#pragma unroll
        for (int k = 0; k < N; k++) {
          const u64* from = H::partial(word, past.lead, first, h) + 2 + H::safe_dim(d);
          if constexpr (Op::BUNDLE == 1) action(values[h][d][k], from + lesser(k, count - 1) * H::SPLIT_STRIDE);
          else if (k < count) action(values[h][d][k], from + k * H::SPLIT_STRIDE);
        }
      });
    };
    const auto load = [&] { each_word([](u64& x, const u64* from) { x = load_relaxed(from); }); };
    const auto fresh = [&] {
      u32 differences = 0;
      each_word([&](u64 x, const u64*) { differences |= x >> 32 ^ Op::stamp(c); });
      return !differences;
    };
    c.until(TAGS, 0, [&] {
      if constexpr (BATCH > 1 && N > 8) c.find_self();  // so many addresses would spill if they were kept across the loop
      return load(), fresh();
    });
#pragma unroll
    for (int h = 0; h < HELD; h++) {
      const float own_top = from_bits(scales[h][0]);
      H::raise_top(h, fmaxf(top[h], logit_of(warp_max(ordinal_of(own_top)))));
      const float share = c.lane < count ? softmax_weight(own_top, top[h]) : 0;
      sum[h] += lane_sum(share * from_bits(scales[h][1]));
#pragma unroll
      for (int k = 0; k < N; k++) {
        const float kth = shuffle(share, k);
#pragma unroll
        for (int d = 0; d < DIMS; d++) out[h][d] += kth * from_bits(values[h][d][k]);
      }
    }
  }

  // `last` says that no read follows these heads'.
  DEVICE void attend(bool waits, bool last) {
    take_current(waits);
    if constexpr (BATCH > 1 && Op::CAUSAL)
      if (past.earlier_in_window()) take_earlier_rows(past.earlier_in_window());
    if constexpr (BATCH > 1 && !Op::CAUSAL)
      if (c.row(first_row).count > 1) take_earlier_rows(c.row(first_row).count - 1);
    if constexpr (Op::SPLITS > 0) {
      constexpr int MOST = Op::SPLITS * Op::BUNDLE, N = divide_up(MOST, divide_up(MOST, greater(1, lesser(32, MOST_WORDS / (HELD * DIMS)))));
#pragma unroll 1
      for (int first = 0; first < past.splits; first += N) merge_partials<N>(first);
    }
    int slots = 0;
    if constexpr (!ALWAYS_SPLIT) {
#pragma unroll
      for (int row = 0; row < BATCH; row++) slots += 2 * divide_up(Past<Op>(c, row).unsplit().blocks(), Past<Op>::TILE);
    }
    if (last && slots < Op::EARLY) {
      if (BATCH > 1 || past.splits) c.sync();  // else taking the current position has
      Op::signal(c);
    }
#pragma unroll 1
    for (int row = 0; row < BATCH && !ALWAYS_SPLIT; row++) {
      const Span span = Past<Op>(c, row).unsplit();
      if (BATCH > 1 && span.blocks()) c.sync();  // all have read the fresh keys and values, or the last sweep's results
      if (span.blocks()) H::sweep(row, span);
    }
    if (last && Op::EARLY && slots >= Op::EARLY) Op::signal(c);  // a sweep has synced
    if constexpr (Op::Sink::GIVEN)
      each([&](int h, int d) { if (d == 0) sum[h] += softmax_weight(sinks[h].value(H::first + H::head(h), 0, nullptr, nullptr), top[h]); });
    each([&](int h, int d) {
      if (H::holds(h, d)) c.publish(Op::output(at(h, d)), divide(out[h][d], sum[h]), Op::tag(c));
    });
    c.sync();
  }
};

template <class Op> DEVICE void attention(Consumer& c, int start, int stop) {
  Op::peek(c);
#pragma unroll 1
  for (int head = start, count; head < stop; head += count) {
    count = Past<Op>::together(head, stop);
    c.find_self(), Attender<Op>(c, head, count).attend(head == start, head + count == stop);
  }
  if (!Op::EARLY) Op::signal(c);
}
