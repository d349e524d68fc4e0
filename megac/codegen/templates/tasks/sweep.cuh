// The softmax of some queries over a span of cached positions, on the tensor cores, from the ring.
//
// The queries are TOGETHER heads for each of up to ROWS rows, and a warp takes eight: a query tile. The warps of a query
// tile take the blocks in turn, and each keeps a running softmax. Scores have the queries as lines, and so leave each
// lane with just the weights that it needs as the second factor of the transposed values.
//
// A wide head's values do not fit one warp's registers. There every warp takes every block, and an eighth of the
// dimensions. The warps add up their shares of the scores in shared memory, and so all keep the same softmax.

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
    Quad shares[Op::WIDE ? Op::TILE * WARPS * 32 : 1];  // of a tile's scores, by block, warp and lane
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

template <class Op, int ROWS> struct Sweep {
  typedef Past<Op> Cut;
  typedef Factors<typename Op::Cached> F;
  typedef typename F::T T;
  typedef SweepArrays<Op, ROWS> Room;
  static constexpr int SIZE = Op::HEAD_SIZE, STEPS = divide_up(Room::STEPS, Op::WIDE ? WARPS : 1), MOST_TILES = power_of_two_above(divide_up(Room::QUERIES, 8));
  static constexpr int SHARE = divide_up(Cut::TILE * MOST_TILES, WARPS);  // the most blocks that a warp takes from one slot
  static constexpr float LIFT = T::NARROW_RANGE ? 16384 : 1;  // keeps small weights within fp16's range

  // The logarithm of the number of query tiles, rounded up. Warp w serves tile w modulo that power of two.
  static DEVICE int tile_bits(int rows) { return MOST_TILES == 1 ? 0 : (rows * Op::TOGETHER > 8) + (rows * Op::TOGETHER > 16) + (rows * Op::TOGETHER > 32); }

  Consumer& c;
  const typename Room::Queries& queries;
  const int rows, bits = tile_bits(rows), first_query = 8 * (c.warp & ((1 << bits) - 1));
  const int line = c.lane / 4, quarter = c.lane % 4;
  float top = LOWEST, sum = 0;  // of query `line`
  float out[STEPS][4] = {};  // dimensions `line` and `line + 8` of each step, by queries 2 * quarter and the next

  DEVICE Sweep(Consumer& c, const typename Room::Queries& queries, int rows) : c(c), queries(queries), rows(rows) {}

  // A warp's n-th step of 16 dimensions.
  DEVICE int own_step(int n) const { return Op::WIDE ? c.warp + n * WARPS : n; }
  DEVICE bool has_step(int n) const { return !Op::WIDE || (n + 1) * WARPS <= Room::STEPS || own_step(n) < Room::STEPS; }

  // The four 8 by 8 squares of a block's 16 dimensions: (early, low), (early, high), (late, low), (late, high).
  template <bool TRANSPOSED> DEVICE void load(u32 (&squares)[4][F::CACHED_PARTS], int block, int step) const {
    const u32 box = block * Cut::STRIPS + 16 * step / Cut::STRIP;
    const u8* from = Op::WIDE ? c.shared.ring[c.cursor.ahead(box / Cut::SLOT_BOXES).slot] + box % Cut::SLOT_BOXES * Cut::BOX_BYTES
                              : c.shared.ring[c.cursor.slot] + box * Cut::BOX_BYTES;
    const auto at = [&](int position, int dim) {
      const int byte = (16 * step % Cut::STRIP + dim) * (STRIP_BYTES / Cut::STRIP);
      return from + position * STRIP_BYTES + (byte ^ position % 8 * 16);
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
  // The lane gets positions 2 * quarter and the next, of the early half and of the late one. A wide head's are not scaled yet.
  DEVICE void score(float (&scores)[4], int block) const {
    float dots[2][2][4] = {};  // two sums each, for a shorter chain
#pragma unroll
    for (int n = 0; n < STEPS; n++) {
      if (!has_step(n)) continue;
      const int step = own_step(n);
      u32 keys[4][F::CACHED_PARTS];
      load<false>(keys, block, step);
#pragma unroll
      for (int part = 0; part < F::PARTS; part += 2) {
        u32 q[4];
        const int own = lesser(part + c.lane / 8 % 2, F::PARTS - 1);
        load_squares<false>(q, &queries[own][lesser(first_query + c.lane % 8, Room::QUERIES - 1)][16 * step + c.lane / 16 * 8]);
        if (part + 1 == F::PARTS) q[1] = q[3] = 0;
#pragma unroll
        for (int k = 0; k < 2 * lesser(F::CACHED_PARTS, F::PARTS - part); k++)
          T::mma(dots[k % 2][n % 2], q[0], q[1], q[2], q[3], keys[k % 2 * 2][k / 2], keys[k % 2 * 2 + 1][k / 2]);
      }
    }
#pragma unroll
    for (int k = 0; k < 4; k++) {
      const auto& half = dots[k / 2];
      const float dot = (half[0][k % 2] + half[1][k % 2]) + (half[0][k % 2 + 2] + half[1][k % 2 + 2]);
      scores[k] = Op::WIDE ? dot : scaled_score<Op>(dot);
    }
  }

  DEVICE bool outside(int k, int skipped) const { return k / 2 * 8 + 2 * quarter + k % 2 < skipped; }

  // Turns scores into weights. The block's first `skipped` positions lie before the span, or before the query's window.
  DEVICE void weigh(float (&scores)[4], int skipped) {
    float new_top = top;
#pragma unroll
    for (int k = 0; k < 4; k++) scores[k] = outside(k, skipped) ? from_bits(0xff800000) : scores[k], new_top = fmaxf(new_top, scores[k]);
    new_top = fmaxf(new_top, shuffle_xor(new_top, 1)), new_top = fmaxf(new_top, shuffle_xor(new_top, 2));
    const float shrink = softmax_weight(top, new_top), shrinks[2] = {shuffle(shrink, 8 * quarter), shuffle(shrink, 8 * quarter + 4)};
    top = new_top, sum *= shrink;
#pragma unroll
    for (int k = 0; k < 4; k++) sum += scores[k] = softmax_weight(scores[k], top);
#pragma unroll
    for (int k = 0; k < 4 * STEPS; k++) out[k / 4][k % 4] *= shrinks[k % 2];
  }

  DEVICE void add_values(const float (&weights)[4], int block, int skipped) {
    u32 halves[2][F::PARTS], masks[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      split_pair<T>(halves[half], weights[2 * half] * LIFT, weights[2 * half + 1] * LIFT);
      masks[half] = (outside(2 * half, skipped) ? 0 : 0xffff) | (outside(2 * half + 1, skipped) ? 0 : 0xffff0000);
    }
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      if (!has_step(step)) continue;
      u32 v[4][F::CACHED_PARTS];
      load<true>(v, block, own_step(step));
#pragma unroll
      for (int k = F::CACHED_PARTS - 1; k >= 0; k--) {
#pragma unroll
        for (int part = F::PARTS - k - 1; part >= 0; part--)
          T::mma(out[step], v[0][k] & masks[0], v[1][k] & masks[0], v[2][k] & masks[1], v[3][k] & masks[1], halves[0][part], halves[1][part]);
      }
    }
  }

  DEVICE void take_wide_tile(Span span, int first, Quad* shares) {
    const int blocks = lesser(Cut::TILE, span.blocks() - first), slots = divide_up(blocks * Cut::STRIPS, Cut::SLOT_BOXES);
    float weights[Cut::TILE][4] = {};
    const auto each_block = [&](auto action) {
#pragma unroll
      for (int block = 0; block < Cut::TILE; block++)
        if (block < blocks) action(weights[block], block);
    };
    c.await_slots(slots);
    each_block([&](auto& scores, int block) {
      score(scores, block);
      shares[block * CONSUMERS + c.thread] = {{to_bits(scores[0]), to_bits(scores[1]), to_bits(scores[2]), to_bits(scores[3])}};
    });
    if constexpr (!Op::LATENT) c.free_slots(slots);
    c.sync();
    each_block([&](auto& scores, int block) {
      Quad own[WARPS];
#pragma unroll
      for (int w = 0; w < WARPS; w++) own[w] = shares[block * CONSUMERS + 32 * w + c.lane];
#pragma unroll
      for (int k = 0; k < 4; k++) scores[k] = scaled_score<Op>(tree_sum<WARPS>([&](int w) { return from_bits(own[w].word[k]); }));
    });
    c.sync();
    if constexpr (!Op::LATENT) c.await_slots(slots);
    each_block([&](auto& scores, int block) {
      const int skipped = span.first - span.start(first + block);
      weigh(scores, skipped), add_values(scores, block, skipped);
    });
    c.free_slots(slots);
  }

  // Ends with a sync, after which `results` hold every warp's share. Row n attends to nothing before `window_start + n`.
  DEVICE void run(Span span, int window_start, typename Room::Results& results) {
    const int sharers = WARPS >> bits, oldest = ROWS == 1 ? span.first : greater(span.first, window_start + (first_query + line) / Op::TOGETHER);
    const bool has_queries = MOST_TILES == 1 || first_query < rows * Op::TOGETHER;
#pragma unroll 1
    for (int first = 0; first < span.blocks(); first += Cut::TILE) {
      if constexpr (Op::WIDE) {
        take_wide_tile(span, first, results.shares);
        continue;
      }
      float weights[SHARE][4] = {};
      const auto each_block = [&](auto action) {
#pragma unroll
        for (int n = 0; n < SHARE; n++) {
          const int block = (((c.warp >> bits) - first) & (sharers - 1)) + n * sharers;
          if (has_queries && block < lesser(Cut::TILE, span.blocks() - first)) action(weights[n], block, span.start(first + block));
        }
      };
      c.await_slot();
      each_block([&](auto& scores, int block, int) { score(scores, block); });
      c.free_slot();
      if constexpr (SHARE == 1) each_block([&](auto& scores, int, int start) { weigh(scores, oldest - start); });
      c.await_slot();
      each_block([&](auto& scores, int block, int start) {
        if constexpr (SHARE > 1) weigh(scores, oldest - start);
        add_values(scores, block, span.first - start);
      });
      c.free_slot();
    }
    sum = lane_sum<1, 4>(sum);
    if constexpr (ROWS > 1) c.sync();  // the results take the place of the queries
    auto& own = results.of[Op::WIDE ? 0 : c.warp];
#pragma unroll
    for (int k = 0; k < 4 * STEPS; k++) {
      const int query = 2 * quarter + k % 2, dims = 16 * own_step(k / 4) + k / 2 % 2 * 8;
      if (query < Room::QUERIES && dims < SIZE) own[query][dims + line] = out[k / 4][k % 4] * (1 / LIFT);
    }
    if (quarter == 0 && line < Room::QUERIES && (!Op::WIDE || c.warp == 0)) own[line][SIZE] = top, own[line][SIZE + 1] = sum;
    c.sync();
  }
};
