// Temperature, top-k, top-p and min-p, in transformers' order, on one SM for each sequence.
//
// Each filter keeps the ranks from some floor up, so the work is to find floors. All sums are of
// integers, and the draw is a Gumbel-max over hashes of the ids, so no result depends on timing.

template <class Op> struct Sampler {
  static constexpr int BINS = 256;
  struct Scratch {
    u32 bins[BINS], ranks[SAMPLE_LIST], ids[SAMPLE_LIST], count, floor;
    u64 masses[WARPS];
    struct { int start, stop; u32 best; } sources[SMS];  // each SM's rows of the head, the best first
  };
  static_assert(sizeof(Scratch) <= STAGING_BYTES && BINS == CONSUMERS && SMS <= SAMPLE_LIST, "the sampler does not fit");

  Consumer& c;
  const int sequence;
  const Sampling& options = c.launch.sampling;
  Scratch& scratch = *(Scratch*)c.shared.staging;
  u32 floor = 1;
  int listed = 0;  // how many tokens the list holds; 0 while the whole vocabulary is in play
  float top;

  DEVICE Sampler(Consumer& c, int sequence) : c(c), sequence(sequence) {}

  // Calls `action(rank, id)` for each token at or above the floor in N loads of four, which are in flight together.
  // `first(n)` is the first id of a load, and `holds(n, id)` says which of its ids count.
  template <int N, class First, class Holds, class Action> DEVICE void scan(First first, Holds holds, Action action) {
    u32 ranks[N][4] = {};
#pragma unroll
    for (int n = 0; n < N; n++)
      if (first(n) < VOCABULARY) load_relaxed4(ranks[n], c.launch.arena + Op::ranks(At{sequence, first(n)}));
#pragma unroll
    for (int n = 0; n < N; n++) {
      const u32* four = ranks[n];
      if (four[0] < floor && four[1] < floor && four[2] < floor && four[3] < floor) continue;
#pragma unroll 1
      for (int j = 0; j < 4; j++) {
        const u32 rank = j == 0 ? four[0] : j == 1 ? four[1] : j == 2 ? four[2] : four[3];
        if (rank >= floor && holds(n, first(n) + j)) action(rank, first(n) + j);
      }
    }
  }

  // The same for this thread's share of the list, or of the whole vocabulary.
  template <class Action> DEVICE void each(Action action) {
    for (int k = c.thread; k < listed; k += CONSUMERS)
      if (scratch.ranks[k] >= floor) action(scratch.ranks[k], scratch.ids[k]);
#pragma unroll 1
    for (int first = 4 * c.thread; first < VOCABULARY && !listed; first += 16 * CONSUMERS)
      scan<4>([&](int n) { return first + 4 * n * CONSUMERS; }, [](int, int id) { return id < VOCABULARY; }, action);
  }

  DEVICE float below_top(u32 rank) const { return divide(logit_of(rank) - top, options.temperature); }

  // The k-th best of the SMs' picks is a floor under the top k. What lies above it nearly always fits the list,
  // and comes from the rows of those SMs alone whose picks reach it.
  DEVICE void shortlist() {
    constexpr int MOST = divide_up(SMS, CONSUMERS), N = 16;
    Task rows[MOST];
#pragma unroll
    for (int n = 0; n < MOST; n++) {
      const int sm = lesser(n * CONSUMERS + c.thread, SMS - 1);
      rows[n] = task_of(sm, Op::HEAD_PHASE);
      scratch.ranks[sm] = load_relaxed(c.launch.arena + Op::picks(At{sequence, 2 * sm}));
    }
    if (c.thread == 0) scratch.count = 0, scratch.floor = 1;
    c.sync();
#pragma unroll
    for (int n = 0; n < MOST; n++) {
      const int sm = n * CONSUMERS + c.thread;
      if (sm >= SMS) break;
      const u32 own = scratch.ranks[sm];
      int better = 0;
#pragma unroll 12
      for (int other = 0; other < SMS; other++) better += scratch.ranks[other] > own || (scratch.ranks[other] == own && other < sm);
      if (better == options.top_k - 1 && own) scratch.floor = own;
      scratch.sources[better] = {rows[n].start, rows[n].stop, own};
    }
    c.sync();
    floor = scratch.floor;
#pragma unroll 1
    for (int k = 0; k < SMS && scratch.sources[k].best >= floor; k += N) {
      const auto source = [&](int n) { return scratch.sources[lesser(k + n, SMS - 1)]; };
#pragma unroll 1
      for (int offset = 4 * c.thread; offset < Op::MOST_ROWS + 3; offset += 4 * CONSUMERS) {
        const auto first = [&](int n) { return k + n < SMS && source(n).best >= floor ? source(n).start / 4 * 4 + offset : VOCABULARY; };
        scan<N>(first, [&](int n, int id) { return id >= source(n).start && id < source(n).stop; }, [&](u32 rank, u32 id) {
          const u32 place = add_shared(&scratch.count, 1);
          if (place < SAMPLE_LIST) scratch.ranks[place] = rank, scratch.ids[place] = id;
        });
      }
    }
    c.sync();
    listed = scratch.count <= SAMPLE_LIST ? scratch.count : 0;
  }

  // Raises the floor as far as leaves `target` of weight at or above it, a byte of the rank at a time.
  template <class Weight> DEVICE void keep(u32 target, Weight weight) {
    u32 prefix = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
      scratch.bins[c.thread] = 0;
      c.sync();
      each([&](u32 rank, u32) {
        if ((rank ^ prefix) >> shift < BINS) add_shared(&scratch.bins[rank >> shift & (BINS - 1)], weight(rank));
      });
      c.sync();
      // Every warp scans the bins from the top, eight to a lane.
      const u32* bins = scratch.bins + BINS - 8 * (c.lane + 1);
      u32 sum = 0, above = 0, found = 0, passed = 0;
      for (int j = 0; j < 8; j++) sum += bins[j];
      for (int lanes = 1; lanes < 32; lanes *= 2) {
        const u32 other = shuffle_xor(sum, lanes);
        above += c.lane & lanes ? other : 0, sum += other;
      }
      for (int j = 7; j >= 0; above += bins[j--])
        if (above < target && above + bins[j] >= target) found = bins + j - scratch.bins, passed = above;
      prefix |= warp_max(found) << shift, target -= warp_max(passed);
      c.sync();
    }
    floor = prefix > floor ? prefix : floor;
  }

  DEVICE void keep_top_p() {
    u64 mass = 0;
    each([&](u32 rank, u32) { mass += (u64)(expf(below_top(rank)) * 0x1p36f); });
    for (int lanes = 1; lanes < 32; lanes *= 2) mass += (u64)shuffle_xor((u32)(mass >> 32), lanes) << 32 | shuffle_xor((u32)mass, lanes);
    if (c.lane == 0) scratch.masses[c.warp] = mass;
    c.sync();
    mass = 0;
    for (const u64 share : scratch.masses) mass += share;
    const float unit = divide(0x1p67f, (float)mass);  // the probabilities sum to 2^31
    keep((u32)fmaxf(options.top_p * 0x1p31f, 1), [&](u32 rank) { return (u32)(expf(below_top(rank)) * unit + 0.5f); });
  }

  DEVICE float gumbel(u32 id) const {
    const u32 draw = (c.step - c.launch.given_steps) * BATCH + sequence;  // however much of the prompt was cached
    u64 x = options.seed + 0x9e3779b97f4a7c15 * ((u64)draw << 32 | id);  // SplitMix64
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9, x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return -logf(-log1pf(-fminf(((u32)(x >> 32) + 0.5f) * 0x1p-32f, 0x1.fffffep-1f)));
  }

  // The first warp gets the result.
  DEVICE Pick draw() {
    const Pick best = Pick::best_of<SMS>(c, c.launch.arena + Op::picks(At{sequence, 0}));
    top = logit_of(best.rank);
    if (options.temperature == 0 || top - top != 0) return best;
    if (options.top_k) shortlist(), keep(options.top_k, [](u32) { return 1u; });
    if (options.top_p < 1) keep_top_p();
    const float least = logf(options.min_p);
    Pick pick;
    each([&](u32 rank, u32 id) {
      if (below_top(rank) >= least) pick.offer(rank_of(below_top(rank) + gumbel(id)), id);
    });
    pick.settle_in_warps<WARPS>(c);
    return pick;
  }
};

template <class Op> DEVICE void sample(Consumer& c, int start, int stop) {
  Op::wait(c);
#pragma unroll 1
  for (int sequence = start; sequence < stop; sequence++) {
    const Pick pick = Sampler<Op>(c, sequence).draw();
    if (c.thread == 0) pick.store(c.launch.arena + Op::output(At{sequence, 2 * sequence}));
    c.sync();
  }
  Op::signal(c);
}
