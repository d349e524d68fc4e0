// The softmax of some queries over a span of cached positions, on the tensor cores, from the ring.
//
// The queries are TOGETHER heads for each of up to ROWS rows, and a warp takes eight: a query tile. The warps of a query
// tile take the blocks in turn, and each keeps a running softmax. Scores have the queries as lines, and so leave each
// lane with just the weights that it needs as the second factor of the transposed values.
// wide_sweep.cuh does the same for heads that one warp cannot hold.

constexpr float LOWEST = -3.4028234663852886e38f;  // a top that any score replaces, and that makes no NaN

DEVICE float softmax_weight(float score, float top) { return power_of_two((score - top) * 1.4426950408889634f); }

template <class Op> DEVICE float scaled_score(float dot) {
  return Op::SOFTCAP > 0 ? Op::SOFTCAP * tanhf(divide(dot * Op::SCALE, Op::SOFTCAP)) : dot * Op::SCALE;
}

// Numbers go to the tensor cores as 16-bit parts that sum to them. Three bf16 parts lose nothing of an fp32 cache.
template <class Cached> struct Factors {
  typedef Cached T;
  static constexpr int PARTS = 2, CACHED_PARTS = 1;
};
template <> struct Factors<float32> {
  typedef bfloat16 T;
  static constexpr int PARTS = 3, CACHED_PARTS = 3;
};

template <class T, int N> DEVICE void split_pair(u32 (&parts)[N], float low, float high) {
#pragma unroll
  for (int part = 0; part < N; part++) {
    parts[part] = T::pack(low, high);
    low -= T::at(parts + part, 0), high -= T::at(parts + part, 1);
  }
}

// What a sweep reads and writes in the staging memory. Lines are padded, so that no two meet in a bank.
template <class Op, int ROWS> struct SweepArrays {
  static constexpr int SIZE = Op::HEAD_SIZE, STEPS = divide_up(SIZE, 16), QUERIES = ROWS * Op::TOGETHER;
  typedef u16 Queries[Factors<typename Op::Cached>::PARTS][QUERIES][16 * STEPS + 8];
  union Results {
    float of[Op::WIDE ? 1 : WARPS][lesser(QUERIES, 8)][SIZE + 4];  // the weighted values, the top score, the sum of the weights
    Quad shares[Op::WIDE ? Op::TILE * (CONSUMERS + 32) : 1];  // until then, the warps' shares of a wide head's scores, and their sums
  };
};

// All that attention keeps there: TEAMS sets of queries, each for ROWS rows.
template <class Op, int TEAMS, int ROWS> struct Scratch {
  union {
    alignas(16) typename SweepArrays<Op, ROWS>::Queries queries[TEAMS];
    typename SweepArrays<Op, ROWS>::Results results;
  };
};
template <class Op, int TEAMS> struct Scratch<Op, TEAMS, 1> {
  alignas(16) typename SweepArrays<Op, 1>::Queries queries[TEAMS];
  union {
    typename SweepArrays<Op, 1>::Results results;
    typename Op::Cached::Bits fresh[TEAMS][2][Op::HEAD_SIZE];  // each row's key and value, until the first sweep
  };
  float sums[2][Op::TOGETHER + 2][WARPS];
};

// A warp's running softmax of eight queries, with STEPS steps of 16 dimensions of their values.
template <class Op, int STEPS> struct Softmax {
  typedef Past<Op> Cut;
  typedef Factors<typename Op::Cached> F;
  typedef typename F::T T;
  typedef u32 Squares[4][F::CACHED_PARTS];  // of a block's step: (early, low), (early, high), (late, low), (late, high)
  static constexpr float LIFT = T::NARROW_RANGE ? 16384 : 1;  // keeps small weights within fp16's range

  Consumer& c;
  const int line = c.lane / 4, quarter = c.lane % 4;
  float top = LOWEST, sum = 0;  // of query `line`
  float out[STEPS][4] = {};  // dimensions `line` and `line + 8` of each step, by queries 2 * quarter and the next

  DEVICE Softmax(Consumer& c) : c(c) {}

  // The step that starts at this dimension of a box.
  template <bool TRANSPOSED> DEVICE void load(Squares& squares, const u8* box, int first) const {
    const auto at = [&](int position, int dim) {
      const int byte = (first + dim) * (STRIP_BYTES / Cut::STRIP);
      return box + position * STRIP_BYTES + (byte ^ position % 8 * 16);
    };
    if constexpr (F::CACHED_PARTS == 1) load_squares<TRANSPOSED>(squares[0], at(c.lane % 8 + c.lane / 16 * 8, c.lane & 8));
    else {
#pragma unroll
      for (int k = 0; k < 4; k++) {
        const auto item = [&](int j) {
          return *(const float*)at(k / 2 * 8 + (TRANSPOSED ? 2 * quarter + j : line), k % 2 * 8 + (TRANSPOSED ? line : 2 * quarter + j));
        };
        split_pair<T>(squares[k], item(0), item(1));
      }
    }
  }

  // Lines 0 to 7 of the first factor are one part of the queries, and lines 8 to 15 the next part.
  template <class Queries> DEVICE void load_queries(u32 (&q)[4], const Queries& queries, int query, int part, int step) const {
    load_squares<false>(q, &queries[lesser(part + c.lane / 8 % 2, F::PARTS - 1)][query][16 * step + c.lane / 16 * 8]);
    if (part + 1 == F::PARTS) q[1] = q[3] = 0;
  }

  // The lane gets positions 2 * quarter and the next, of the early half and of the late one.
  template <class Keys, class Queries> DEVICE void multiply(float (&scores)[4], Keys get_keys, Queries get_queries) const {
    float dots[2][2][4] = {};  // two sums each, for a shorter chain
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      Squares keys;
      get_keys(keys, step);
#pragma unroll
      for (int part = 0; part < F::PARTS; part += 2) {
        u32 q[4];
        get_queries(q, part, step);
#pragma unroll
        for (int k = 0; k < 2 * lesser(F::CACHED_PARTS, F::PARTS - part); k++)
          T::mma(dots[k % 2][step % 2], q[0], q[1], q[2], q[3], keys[k % 2 * 2][k / 2], keys[k % 2 * 2 + 1][k / 2]);
      }
    }
#pragma unroll
    for (int k = 0; k < 4; k++) {
      const auto& half = dots[k / 2];
      scores[k] = (half[0][k % 2] + half[1][k % 2]) + (half[0][k % 2 + 2] + half[1][k % 2 + 2]);
    }
  }

  DEVICE bool outside(int k, int skipped) const { return k / 2 * 8 + 2 * quarter + k % 2 < skipped; }

  // Turns N blocks' scores into weights. The n-th block's first `skipped(n)` positions lie before the span, or before the query's window.
  template <int N, class Skipped> DEVICE void weigh(float (&scores)[N][4], Skipped skipped) {
    float new_top = top;
#pragma unroll
    for (int k = 0; k < 4 * N; k++) {
      float& score = scores[k / 4][k % 4];
      score = outside(k % 4, skipped(k / 4)) ? from_bits(0xff800000) : score, new_top = fmaxf(new_top, score);
    }
    new_top = fmaxf(new_top, shuffle_xor(new_top, 1)), new_top = fmaxf(new_top, shuffle_xor(new_top, 2));
    const float shrink = softmax_weight(top, new_top), shrinks[2] = {shuffle(shrink, 8 * quarter), shuffle(shrink, 8 * quarter + 4)};
    top = new_top, sum *= shrink;
#pragma unroll
    for (int k = 0; k < 4 * N; k++) sum += scores[k / 4][k % 4] = softmax_weight(scores[k / 4][k % 4], top);
#pragma unroll
    for (int k = 0; k < 4 * STEPS; k++) out[k / 4][k % 4] *= shrinks[k % 2];
  }

  template <class Values> DEVICE void add_values(const float (&weights)[4], int skipped, Values get_values) {
    u32 halves[2][F::PARTS], masks[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      split_pair<T>(halves[half], weights[2 * half] * LIFT, weights[2 * half + 1] * LIFT);
      masks[half] = (outside(2 * half, skipped) ? 0 : 0xffff) | (outside(2 * half + 1, skipped) ? 0 : 0xffff0000);
    }
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      Squares v;
      get_values(v, step);
#pragma unroll
      for (int k = F::CACHED_PARTS - 1; k >= 0; k--) {
#pragma unroll
        for (int part = F::PARTS - k - 1; part >= 0; part--)
          T::mma(out[step], v[0][k] & masks[0], v[1][k] & masks[0], v[2][k] & masks[1], v[3][k] & masks[1], halves[0][part], halves[1][part]);
      }
    }
  }

  // `dims(n)` is where the n-th step lies in a head. A result has the weighted values, the top and the sum.
  template <int QUERIES, class Dims> DEVICE void store(float (&results)[QUERIES][Op::HEAD_SIZE + 4], Dims dims, bool with_sums) {
#pragma unroll
    for (int k = 0; k < 4 * STEPS; k++) {
      const int query = 2 * quarter + k % 2, first = dims(k / 4) + k / 2 % 2 * 8;
      if (query < QUERIES && first < Op::HEAD_SIZE) results[query][first + line] = out[k / 4][k % 4] * (1 / LIFT);
    }
    if (with_sums && quarter == 0 && line < QUERIES) results[line][Op::HEAD_SIZE] = top, results[line][Op::HEAD_SIZE + 1] = sum;
  }
};

template <class Op, int ROWS> struct Sweep : Softmax<Op, SweepArrays<Op, ROWS>::STEPS> {
  typedef Past<Op> Cut;
  typedef SweepArrays<Op, ROWS> Room;
  typedef Softmax<Op, Room::STEPS> S;
  using S::c, S::line, S::sum;
  static constexpr int MOST_TILES = power_of_two_above(divide_up(Room::QUERIES, 8));
  // A burst is the blocks that are taken from the ring together. A short sweep's time goes by the number of those, so with one row
  // a burst has two blocks for each warp, if the ring has room. While a long past streams, it leaves more of the ring to the producer.
  static constexpr int BURST_TILES = BATCH > 1 ? 1 : greater(1, lesser(2 * WARPS / Cut::TILE, Op::STREAMS ? lesser(2, SLOTS / 4) : lesser(4, SLOTS / 2)));
  static constexpr int BURST = BURST_TILES * Cut::TILE, SHARE = divide_up(BURST * MOST_TILES, WARPS);  // blocks: of all warps, and of one
  static constexpr bool AT_ONCE = BATCH == 1 && SLOTS > 1;  // it awaits a burst's keys and values together

  // The logarithm of the number of query tiles, rounded up. Warp w serves tile w modulo that power of two.
  static DEVICE int tile_bits(int rows) { return MOST_TILES == 1 ? 0 : (rows * Op::TOGETHER > 8) + (rows * Op::TOGETHER > 16) + (rows * Op::TOGETHER > 32); }

  const typename Room::Queries& queries;
  const int rows, bits = tile_bits(rows), first_query = 8 * (this->c.warp & ((1 << bits) - 1));

  DEVICE Sweep(Consumer& c, const typename Room::Queries& queries, int rows) : S(c), queries(queries), rows(rows) {}

  // Of a block of the burst. The values are read transposed.
  template <bool VALUES> DEVICE auto loader(u32 block) const {
    // An fp32 cache is read word by word. Without this `zero`, the compiler works out every word's offset before the loop, and spills them.
    const u32 place = block % Cut::TILE + (S::F::CACHED_PARTS > 1 ? c.shared.tasks[0].zero : 0);
    const u8* first = c.shared.ring[c.cursor.ahead(AT_ONCE ? block / Cut::TILE * 2 + VALUES : 0).slot] + place * Cut::STRIPS * Cut::BOX_BYTES;
    return [this, first](typename S::Squares& squares, int step) {
      S::template load<VALUES>(squares, first + 16 * step / Cut::STRIP * Cut::BOX_BYTES, 16 * step % Cut::STRIP);
    };
  }

  // Ends with a sync, after which `results` hold every warp's share. Row n attends to nothing before `window_start + n`.
  DEVICE void run(Span span, int window_start, typename Room::Results& results) {
    const int sharers = WARPS >> bits, oldest = ROWS == 1 ? span.first : greater(span.first, window_start + (first_query + line) / Op::TOGETHER);
    const bool has_queries = MOST_TILES == 1 || first_query < rows * Op::TOGETHER;
    const int query = lesser(first_query + c.lane % 8, Room::QUERIES - 1);
    constexpr bool HOLDS = BATCH == 1 && SHARE > 1 && S::F::PARTS == 2;  // its queries, in registers
    u32 held[HOLDS ? Room::STEPS : 1][4];
#pragma unroll
    for (int step = 0; step < HOLDS * Room::STEPS; step++) S::load_queries(held[step], queries, query, 0, step);
    const auto get_queries = [&](auto& q, int part, int step) {
      if constexpr (HOLDS) q[0] = held[step][0], q[1] = held[step][1], q[2] = held[step][2], q[3] = held[step][3];
      else S::load_queries(q, queries, query, part, step);
    };
#pragma unroll 1
    for (int first = 0; first < span.blocks(); first += BURST) {
      const int blocks = lesser(BURST, span.blocks() - first), slots = 2 * (((u32)blocks + Cut::TILE - 1) / Cut::TILE);
      const auto block = [&](int n) { return (((c.warp >> bits) - (BURST % WARPS ? first : 0)) & (sharers - 1)) + n * sharers; };
      const auto has = [&](int n) { return has_queries && block(n) < blocks; };
      // Only a span's first block can start before it.
      const auto skipped = [&](int n, int from) { return n && ROWS == 1 ? 0 : from - span.start(first + block(n)); };
      float weights[SHARE][4] = {};
      AT_ONCE ? c.await_slots(slots) : c.await_slot();
#pragma unroll
      for (int n = 0; n < SHARE; n++)
        if (has(n)) S::multiply(weights[n], loader<false>(block(n)), get_queries);
      if constexpr (!AT_ONCE) c.free_slot(), c.await_slot();
      if (has(0)) {
#pragma unroll
        for (int k = 0; k < 4 * SHARE; k++) weights[k / 4][k % 4] = scaled_score<Op>(weights[k / 4][k % 4]);
        S::weigh(weights, [&](int n) { return has(n) ? skipped(n, oldest) : KV_ROWS; });
#pragma unroll
        for (int n = 0; n < SHARE; n++)
          if (has(n)) S::add_values(weights[n], n ? 0 : skipped(0, span.first), loader<true>(block(n)));
      }
      AT_ONCE ? c.free_slots(slots) : c.free_slot();
    }
    sum = lane_sum<1, 4>(sum);
    if constexpr (ROWS > 1) c.sync();  // the results take the place of the queries
    S::store(results.of[c.warp], [](int step) { return 16 * step; }, true);
    c.sync();
  }
};
