// The sweep of a head whose values do not fit one warp's registers, or that is latent.
//
// Every warp takes every block, and an eighth of the dimensions: a whole strip of each eight, and then single steps of the
// strips that are left. The warps add up their shares of the scores in shared memory, and so all keep the same softmax.
// Steps and blocks that are not there repeat the last one with no weight, so that a tile is one run of instructions.

template <class Op> struct WideSteps {
  static constexpr int ALL = divide_up(Op::HEAD_SIZE, 16), A_STRIP = Past<Op>::STRIP / 16;
  static constexpr int IN_STRIPS = ALL / (A_STRIP * WARPS) * A_STRIP, OWN = divide_up(ALL, WARPS);  // of one warp
};

template <class Op> struct WideSweep : Softmax<Op, WideSteps<Op>::OWN> {
  typedef Past<Op> Cut;
  typedef WideSteps<Op> Steps;
  typedef SweepArrays<Op, 1> Room;
  typedef Softmax<Op, Steps::OWN> S;
  using S::c, S::sum;

  u32 queries[Steps::OWN][divide_up(S::F::PARTS, 2)][4];

  // The warp's n-th step is step `within(n)` of strip `strip(n)`.
  DEVICE u32 step(int n) const { return n < Steps::IN_STRIPS ? strip(n) * Steps::A_STRIP + within(n) : n * WARPS + c.warp; }
  DEVICE u32 safe_step(int n) const { return lesser(n * WARPS + c.warp, Steps::ALL - 1); }
  DEVICE u32 strip(int n) const { return n < Steps::IN_STRIPS ? n / Steps::A_STRIP * WARPS + c.warp : safe_step(n) / Steps::A_STRIP; }
  DEVICE u32 within(int n) const { return (n < Steps::IN_STRIPS ? n : safe_step(n)) % Steps::A_STRIP; }

  DEVICE WideSweep(Consumer& c, const typename Room::Queries& staged) : S(c) {
#pragma unroll
    for (int n = 0; n < Steps::OWN; n++) {
#pragma unroll
      for (int part = 0; part < S::F::PARTS; part += 2) {
        u32 (&q)[4] = queries[n][part / 2];
        S::load_queries(q, staged, lesser(c.lane % 8, Room::QUERIES - 1), part, lesser(step(n), Steps::ALL - 1));
        if (step(n) >= Steps::ALL) q[0] = q[1] = q[2] = q[3] = 0;
      }
    }
  }

  template <bool TRANSPOSED> DEVICE auto loader(int block) const {
    return [this, block](typename S::Squares& squares, int n) {
      const u32 box = block * Cut::STRIPS + strip(n);
      const u8* slot = c.shared.ring[c.cursor.ahead(box / Cut::SLOT_BOXES).slot];
      S::template load<TRANSPOSED>(squares, slot + box % Cut::SLOT_BOXES * Cut::BOX_BYTES, 16 * within(n));
    };
  }

  DEVICE void take_tile(Span span, int first, Quad* shares) {
    const int blocks = lesser(Cut::TILE, span.blocks() - first), slots = divide_up(blocks * Cut::STRIPS, Cut::SLOT_BOXES);
    float weights[Cut::TILE][4];
    const auto each_block = [&](auto action) {
#pragma unroll
      for (int k = 0; k < Cut::TILE; k++) action(weights[k], k, lesser(k, blocks - 1));
    };
    const auto skipped = [&](int k) { return k < blocks ? span.first - span.start(first + k) : KV_ROWS; };
    c.await_slots(slots);
    each_block([&](auto& scores, int, int block) {
      S::multiply(scores, loader<false>(block), [&](auto& q, int part, int n) {
#pragma unroll
        for (int j = 0; j < 4; j++) q[j] = queries[n][part / 2][j];
      });
    });
    each_block([&](auto& scores, int k, int) {
      shares[k * CONSUMERS + c.thread] = {{to_bits(scores[0]), to_bits(scores[1]), to_bits(scores[2]), to_bits(scores[3])}};
    });
    if constexpr (!Op::LATENT) c.free_slots(slots);
    c.sync();
    Quad* sums = shares + Cut::TILE * CONSUMERS;
#pragma unroll
    for (int from = 0; from < 128 * Cut::TILE; from += CONSUMERS) {  // a block has 128 scores, and a thread adds up one
      const int score = from + c.thread, quad = score / 128 * CONSUMERS + score / 4 % 32;
      const auto share = [&](int w) { return from_bits(shares[quad + 32 * w].word[score % 4]); };
      if (score < 128 * Cut::TILE) sums[score / 4].word[score % 4] = to_bits(scaled_score<Op>(tree_sum<WARPS>(share)));
    }
    c.sync();
    each_block([&](auto& scores, int k, int) {
      const Quad own = sums[32 * k + c.lane];
#pragma unroll
      for (int j = 0; j < 4; j++) scores[j] = from_bits(own.word[j]);
    });
    if constexpr (!Op::LATENT) c.await_slots(slots);
    S::weigh(weights, skipped);
    each_block([&](auto& scores, int k, int block) { S::add_values(scores, skipped(k), loader<true>(block)); });
    c.free_slots(slots);
  }

  // Ends with a sync, after which `results` hold the one result of all the warps.
  DEVICE void run(Span span, typename Room::Results& results) {
#pragma unroll 1
    for (int first = 0; first < span.blocks(); first += Cut::TILE) take_tile(span, first, results.shares);
    sum = lane_sum<1, 4>(sum);
    c.sync();  // the results take the place of the last scores
    S::store(results.of[0], [&](int n) { return 16 * step(n); }, c.warp == 0);
    c.sync();
  }
};
