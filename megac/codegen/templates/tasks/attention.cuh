// Attention for a range of query heads: the current position, then the past, from the ring or from a split-KV op's parts.

template <class Op> struct Attender : Heads<Op, BATCH> {
  typedef Heads<Op, BATCH> H;
  typedef typename Op::Cached T;
  static constexpr int SIZE = H::SIZE, DIMS = H::DIMS, HELD = H::HELD;
  static constexpr int MOST_WORDS = 17;  // of parts, that a thread can hold without spilling
  using H::at, H::c, H::each, H::has_dim, H::out, H::queries, H::sum, H::top;

  const Past<Op> past;

  DEVICE Attender(Consumer& c, int first, int count) : H(c, c.sequence(), first, count), past(c, c.sequence()) {}

  DEVICE At kv(int d) const { return {H::sequence, H::first / Past<Op>::GROUP * SIZE + H::safe_dim(d)}; }

  DEVICE void append(int d, typename T::Bits key, typename T::Bits value) const {
    const Sequence& own = c.launch.sequences[H::sequence];
    if (H::first % Past<Op>::GROUP || H::place(0) || !has_dim(d) || !own.capacity) return;
    const u64 head_items = (u64)own.capacity * SIZE;
    auto* to = (typename T::Bits*)(own.cache + (u64)own.capacity * Op::CACHE_OFFSET);
    to += (2 * c.layer * Op::KV_HEADS + H::first / Past<Op>::GROUP) * head_items + past.position * SIZE + H::dim(d);
    store_relaxed(to, key), store_relaxed(to + Op::KV_HEADS * head_items, value);
  }

  // Starts the softmax with this position. Each head's threads compute the key and the value for themselves.
  DEVICE void take_current(bool waits) {
    typename Op::Key keys[DIMS];
    typename Op::Value values[DIMS];
    const auto each_formula = [&](auto action) {
      each([&](int h, int d) {
        action(queries[h][d], at(h, d), h, d);
        if (h == 0) action(keys[d], kv(d), HELD, d), action(values[d], kv(d), HELD + 1, d);
      });
    };
    each_formula([&](auto& formula, At at, int, int) { formula.prefetch(c, at); });
    if (waits) Op::wait(c);
    gather(c, [&](auto action) { each_formula([&](auto& formula, At at, int, int) { action(formula, at); }); });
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
      const auto value = T::narrow(values[d].value(kv(d).i, 0, totals[HELD + 1], nullptr));
      H::stage(h, d, query);
      dots[h] += has_dim(d) ? query * T::widen(key) : 0, out[h][d] = T::widen(value);
      if (h == 0) append(d, key, value);
    });
    H::add_up(dots);
    each([&](int h, int) { top[h] = scaled_score<Op>(dots[h]), sum[h] = 1; });
  }

  // Takes in N parts from `first` on. Lane k reads the top and the sum of the k-th, and every lane its own values.
  template <int N> DEVICE void merge_parts(int first) {
    const int count = lesser(N, past.parts - first), word = Op::partials(At{H::sequence, 0});
    u64 scales[HELD][2], values[HELD][DIMS][N];
    // Past the last part, the last is read again and gets no share.
    const auto each_word = [&](auto action) {
      each([&](int h, int d) {
#pragma unroll
        for (int j = 0; j < 2 * (d == 0); j++) action(scales[h][j], H::part(word, first + lesser(c.lane, count - 1), h) + j);
#pragma unroll
        for (int k = 0; k < N; k++) action(values[h][d][k], H::part(word, first, h) + 2 + H::safe_dim(d) + lesser(k, count - 1) * H::PART_STRIDE);
      });
    };
    const auto load = [&] { each_word([](u64& x, const u64* from) { x = load_relaxed(from); }); };
    const auto fresh = [&] {
      u32 differences = 0;
      each_word([&](u64 x, const u64*) { differences |= x >> 32 ^ Op::stamp(c); });
      return !differences;
    };
    load(), c.until(TAGS, 0, fresh, load);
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
    if constexpr (Op::SPLITS > 0) {
      constexpr int N = divide_up(Op::SPLITS, divide_up(Op::SPLITS, greater(1, MOST_WORDS / (HELD * DIMS))));
#pragma unroll 1
      for (int first = 0; first < past.parts; first += N) merge_parts<N>(first);
    }
    int slots = 0;
#pragma unroll
    for (int sequence = 0; sequence < BATCH; sequence++) slots += 2 * divide_up(Past<Op>(c, sequence).unsplit().blocks(), Past<Op>::TILE);
    if (last && slots < Op::EARLY) c.sync(), Op::signal(c);
#pragma unroll 1
    for (int sequence = 0; sequence < BATCH; sequence++) {
      const Span span = Past<Op>(c, sequence).unsplit();
      if (span.blocks()) H::sweep(sequence, span);
      if (BATCH > 1 && span.blocks()) c.sync();
    }
    if (last && Op::EARLY && slots >= Op::EARLY) Op::signal(c);  // a sweep has synced
    each([&](int h, int d) {
      if (H::holds(h, d)) c.publish(Op::output(at(h, d)), divide(out[h][d], sum[h]), Op::tag(c));
    });
    c.sync();
  }
};

template <class Op> DEVICE void attention(Consumer& c, int start, int stop) {
#pragma unroll 1
  for (int head = start, count; head < stop; head += count) {
    count = Past<Op>::together(head, stop);
    c.find_self(), Attender<Op>(c, head, count).attend(head == start, head + count == stop);
  }
  if (!Op::EARLY) Op::signal(c);
}
