// The query heads that share a read of keys and values, as the threads hold them before and after the sweep.
//
// Each of SEQUENCES has a team. A thread holds DIMS dimensions of HELD heads, and a warp's lanes lie in one head.

template <class Op, int SEQUENCES> struct Heads {
  typedef Factors<typename Op::Cached> F;
  typedef Scratch<Op, SEQUENCES> Room;
  static_assert(sizeof(Room) <= STAGING_BYTES, "the schedule counted too little room for attention");
  static constexpr int SIZE = Op::HEAD_SIZE, MEMBERS = CONSUMERS / SEQUENCES;
  static constexpr int ACROSS = lesser(greater(32, power_of_two_above(SIZE)), MEMBERS), ABREAST = MEMBERS / ACROSS;
  static constexpr int DIMS = divide_up(SIZE, ACROSS), HELD = divide_up(Op::TOGETHER, ABREAST);

  Consumer& c;
  Room& room = *(Room*)c.shared.staging;
  const int sequence, first, count;
  typename Op::Query queries[HELD][DIMS];
  float top[HELD], sum[HELD], out[HELD][DIMS];  // a softmax so far
  int rounds = 0;  // of sums

  DEVICE Heads(Consumer& c, int sequence, int first, int count) : c(c), sequence(sequence), first(first), count(count) {}

  DEVICE int team() const { return c.warp / (MEMBERS / 32); }
  DEVICE int place(int h) const { return h * ABREAST + c.warp / (ACROSS / 32) % ABREAST; }  // among the `count` heads
  DEVICE int dim(int d) const { return d * ACROSS + c.thread % ACROSS; }
  DEVICE bool has_dim(int d) const { return SIZE % ACROSS == 0 || dim(d) < SIZE; }
  DEVICE bool holds(int h, int d) const { return place(h) < count && has_dim(d); }

  // A thread with no head or dimension of its own repeats the last, so that all take one path.
  DEVICE int head(int h) const { return lesser(place(h), count - 1); }
  DEVICE int safe_dim(int d) const { return has_dim(d) ? dim(d) : SIZE - 1; }
  DEVICE At at(int h, int d) const { return {sequence, (first + head(h)) * SIZE + safe_dim(d)}; }

  template <class Action> DEVICE void each(Action action) {
#pragma unroll
    for (int k = 0; k < HELD * DIMS; k++) action(k / DIMS, k % DIMS);
  }

  // Sums each of N numbers over the threads of a head. It always syncs.
  template <int N> DEVICE void add_up(float (&x)[N]) {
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

  // Lays a query's parts out for the sweep, with zeros up to a whole step.
  DEVICE void stage(int h, int d, float query) {
    u32 parts[F::PARTS];
    split_pair<typename F::T>(parts, has_dim(d) ? query : 0, 0);
#pragma unroll
    for (int part = 0; part < F::PARTS; part++)
      if (place(h) < Op::TOGETHER && dim(d) < 16 * Room::STEPS) room.queries[team()][part][place(h)][dim(d)] = parts[part];
  }

  DEVICE void raise_top(int h, float new_top) {
    const float shrink = softmax_weight(top[h], new_top);
    top[h] = new_top, sum[h] *= shrink;
#pragma unroll
    for (int d = 0; d < DIMS; d++) out[h][d] *= shrink;
  }

  // All threads sweep a team's span, and that team takes in the warps' results.
  DEVICE void sweep(int whose, Span span) {
    Sweep<Op>(c, room.queries[whose]).run(span, room.results);
    if (whose != team()) return;
#pragma unroll
    for (int h = 0; h < HELD; h++) {
      float new_top = top[h];
#pragma unroll
      for (int w = 0; w < WARPS; w++) new_top = fmaxf(new_top, room.results[w][head(h)][SIZE]);
      raise_top(h, new_top);
#pragma unroll
      for (int w = 0; w < WARPS; w++) {
        const float* result = room.results[w][head(h)];
        const float share = softmax_weight(result[SIZE], new_top);
        sum[h] += share * result[SIZE + 1];
#pragma unroll
        for (int d = 0; d < DIMS; d++) out[h][d] += share * result[safe_dim(d)];
      }
    }
  }

  // Where a part of head h lies in a split-KV op's output: the top, the sum, then the weighted values.
  static constexpr int PART_STRIDE = BATCH * Op::HEADS * (SIZE + 2);
  DEVICE u64* part(int word, int k, int h) const {
    return (u64*)(c.launch.arena + word) + (k * PART_STRIDE + (sequence * Op::HEADS + first + head(h)) * (SIZE + 2));
  }
};
