// The queries that share a read of keys and values, as the threads hold them before and after the sweep.
//
// The threads form TEAMS, and a team has `count` heads for each of up to ROWS rows. A thread holds DIMS dimensions of
// HELD queries, and a warp's lanes lie in one query.

template <class Op, int TEAMS, int ROWS> struct Heads {
  typedef Factors<typename Op::Cached> F;
  typedef Scratch<Op, TEAMS, ROWS> Room;
  static_assert(sizeof(Room) <= STAGING_BYTES, "the schedule counted too little room for attention");
  static constexpr int SIZE = Op::HEAD_SIZE, MEMBERS = CONSUMERS / TEAMS, QUERIES = ROWS * Op::TOGETHER;
  static constexpr int ACROSS = ROWS > 1 ? 32 : lesser(greater(32, power_of_two_above(SIZE)), MEMBERS), ABREAST = MEMBERS / ACROSS;
  static constexpr int DIMS = divide_up(SIZE, ACROSS), HELD = divide_up(QUERIES, ABREAST);

  Consumer& c;
  Room& room = *(Room*)c.shared.staging;
  const int first_row, rows, first, count;
  float top[HELD], sum[HELD], out[HELD][DIMS];  // a softmax so far
  int rounds = 0;  // of sums

  DEVICE Heads(Consumer& c, int first_row, int rows, int first, int count) : c(c), first_row(first_row), rows(rows), first(first), count(count) {}

  DEVICE int team() const { return c.warp / (MEMBERS / 32); }
  DEVICE int place(int h) const { return h * ABREAST + c.warp / (ACROSS / 32) % ABREAST; }  // row * TOGETHER + head
  DEVICE int dim(int d) const { return d * ACROSS + c.thread % ACROSS; }
  DEVICE bool has_dim(int d) const { return SIZE % ACROSS == 0 || dim(d) < SIZE; }
  DEVICE bool holds(int h, int d) const { return place(h) == query(h) && has_dim(d); }

  // A thread with no row, head or dimension of its own repeats the last, so that all take one path.
  DEVICE int row(int h) const { return ROWS == 1 ? 0 : lesser(place(h) / Op::TOGETHER, rows - 1); }
  DEVICE int head(int h) const { return lesser(ROWS == 1 ? place(h) : place(h) % Op::TOGETHER, count - 1); }
  DEVICE int query(int h) const { return row(h) * Op::TOGETHER + head(h); }
  DEVICE int safe_dim(int d) const { return has_dim(d) ? dim(d) : SIZE - 1; }
  DEVICE At at(int h, int d) const { return {first_row + row(h), (first + head(h)) * SIZE + safe_dim(d)}; }

  // With fewer rows than ROWS, all threads leave out the same queries.
  DEVICE bool in_use(int h) const { return ROWS == 1 || h == 0 || h * ABREAST < rows * Op::TOGETHER; }
  template <class Action> DEVICE void each(Action action) {
#pragma unroll
    for (int k = 0; k < HELD * DIMS; k++)
      if (in_use(k / DIMS)) action(k / DIMS, k % DIMS);
  }

  // Sums each of N numbers over the threads of a query. Without bundles it always syncs.
  template <int N> DEVICE void add_up(float (&x)[N]) {
    if constexpr (ROWS > 1) {
#pragma unroll
      for (int k = 0; k < N; k++) x[k] = lane_sum(x[k]);
    } else {
      auto& shares = room.sums[rounds++ % 2];
#pragma unroll
      for (int k = 0; k < N; k++) {
        x[k] = lane_sum(x[k]);
        if (ACROSS > 32 && c.lane == 0) shares[k][c.warp] = x[k];
      }
      c.sync();
#pragma unroll
      for (int k = 0; k < N * (ACROSS > 32); k++) {
        x[k] = 0;
#pragma unroll
        for (int w = 0; w < ACROSS / 32; w++) x[k] += shares[k][c.warp - c.warp % (ACROSS / 32) + w];
      }
    }
  }

  // Lays a query's parts out for the sweep, with zeros up to a whole step.
  DEVICE void stage(int h, int d, float query) {
    u32 parts[F::PARTS];
    split_pair<typename F::T>(parts, has_dim(d) ? query : 0, 0);
#pragma unroll
    for (int part = 0; part < F::PARTS; part++)
      if (place(h) < QUERIES && dim(d) < 16 * divide_up(SIZE, 16)) room.queries[team()][part][place(h)][dim(d)] = parts[part];
  }

  DEVICE void raise_top(int h, float new_top) {
    const float shrink = softmax_weight(top[h], new_top);
    top[h] = new_top, sum[h] *= shrink;
#pragma unroll
    for (int d = 0; d < DIMS; d++) out[h][d] *= shrink;
  }

  // All threads sweep a team's span, and that team takes in the results of each query's warps.
  DEVICE void sweep(int whose, Span span, int window_start = 0) {
    if constexpr (Op::WIDE) WideSweep<Op>(c, room.queries[whose]).run(span, room.results);
    else Sweep<Op, ROWS>(c, room.queries[whose], rows).run(span, window_start, room.results);
    if (whose != team()) return;
    const int bits = Sweep<Op, ROWS>::tile_bits(rows);
#pragma unroll
    for (int h = 0; h < HELD; h++) {
      const auto each_result = [&](auto action) {
#pragma unroll
        for (int n = 0; n < (Op::WIDE ? 1 : WARPS); n++)
          if (in_use(h) && n << bits < WARPS) action(ROWS == 1 ? room.results.of[n][head(h)] : room.results.of[(n << bits) + query(h) / 8][query(h) % 8]);
      };
      float new_top = top[h];
      each_result([&](const float* result) { new_top = fmaxf(new_top, result[SIZE]); });
      raise_top(h, new_top);
      each_result([&](const float* result) {
        const float share = softmax_weight(result[SIZE], new_top);
        sum[h] += share * result[SIZE + 1];
#pragma unroll
        for (int d = 0; d < DIMS; d++) out[h][d] += share * result[safe_dim(d)];
      });
    }
  }

  // A split-KV op's output is [BATCH * SPLITS][HEADS][BUNDLE] partials: each the top, the sum, then the weighted values.
  // This is query h's, of split k of the bundle that starts at row `lead`.
  static constexpr int SPLIT_STRIDE = Op::HEADS * Op::BUNDLE * (SIZE + 2);
  DEVICE u64* partial(int word, int lead, int k, int h) const {
    const int own = (first + head(h)) * Op::BUNDLE + (Op::BUNDLE == 1 ? 0 : first_row + row(h) - lead);
    return (u64*)(c.launch.arena + word) + ((lead * Op::SPLITS + k) * SPLIT_STRIDE + own * (SIZE + 2));
  }
};
