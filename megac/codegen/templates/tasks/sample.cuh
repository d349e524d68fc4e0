// Temperature, top-k, top-p and min-p, in transformers' order, on one SM for each row.
//
// A draw is a Gumbel-max over hashes of the ids, and a sum whose order may vary is of integers, so no result depends on timing.
//
// Each filter keeps the logits from some floor up. Top-k's floor is found by radix selection. Those of top-p and min-p
// are never needed: if the best noisy logit passes them it is the draw, and if not, the draw lies among the greater logits.
// A top-p of 0.9 thus takes 1.1 tries on average.
//
// The code runs once a token, so it is short, and a warp stays together in every loop that loads or adds.

template <class Op> struct Sampler {
  static constexpr int BINS = 256;
  static constexpr float LOG2_E = 1.44269504f;
  struct Scratch {
    alignas(16) u32 bins[BINS];
    u32 ordinals[SAMPLE_LIST], ids[SAMPLE_LIST], count, floor;
    u64 sums[WARPS];
  };
  static_assert(sizeof(Scratch) <= STAGING_BYTES && BINS == CONSUMERS && SMS <= SAMPLE_LIST && SAMPLE_LIST % CONSUMERS == 0, "the sampler does not fit");

  Consumer& c;
  const int row;
  const Sampling& options = c.sequence(row).sampling;
  Scratch& scratch = *(Scratch*)c.shared.staging;
  u32 floor = 1;
  int listed = 0;  // how many tokens the list holds; 0 while the whole vocabulary is in play
  float top, rate;  // the greatest logit; and what turns a distance from it into a power of two

  DEVICE Sampler(Consumer& c, int row) : c(c), row(row) {}

  // N loads of four ordinals, in flight together. Past the vocabulary they give anything.
  template <int N> struct Run {
    u32 ordinals[4 * N];
    int first;

    DEVICE int id(int k) const { return first + k / 4 * 4 * CONSUMERS + k % 4; }
    DEVICE Run(const Sampler& s, int start) : first(start + 4 * s.c.thread) {
#pragma unroll
      for (int k = 0; k < 4 * N; k += 4)
        load_relaxed4(ordinals + k, s.c.launch.arena + Op::ordinals(At{s.row, lesser(id(k), (VOCABULARY - 1) / 4 * 4)}));
    }
  };

  // Calls `action(ordinal, id, in_play)` for this thread's share of the list, or of the whole vocabulary.
  template <class Action> DEVICE void each(Action action) {
#pragma unroll 1
    for (int first = 0; first < listed; first += CONSUMERS) {
      const int k = first + c.thread;
      action(scratch.ordinals[k], scratch.ids[k], k < listed && scratch.ordinals[k] >= floor);
    }
    if (listed) return;
    Run<4> next(*this, 0);
#pragma unroll 1
    for (int first = 0; first < VOCABULARY; first += 16 * CONSUMERS) {
      const Run<4> run = next;
      next = Run<4>(*this, first + 16 * CONSUMERS);
#pragma unroll
      for (int k = 0; k < 16; k++) action(run.ordinals[k], run.id(k), run.id(k) < VOCABULARY && run.ordinals[k] >= floor);
    }
  }

  DEVICE float below_top(u32 ordinal) const { return divide(logit_of(ordinal) - top, options.temperature); }
  DEVICE float log2_weight(u32 ordinal) const { return (logit_of(ordinal) - top) * rate; }
  DEVICE u32 ordinal_at(u32 id) const { return id < VOCABULARY ? load_relaxed(c.launch.arena + Op::ordinals(At{row, (int)id})) : 0; }

  // The k-th best of the SMs' picks is a floor under the top k. What lies above it nearly always fits the list.
  DEVICE void shortlist() {
    for (int sm = c.thread; sm < SMS; sm += CONSUMERS)
      scratch.ordinals[sm] = load_relaxed(c.launch.arena + Op::picks(At{row, 2 * sm}));
    if (c.thread == 0) scratch.count = 0, scratch.floor = 1;
    c.sync();
    for (int sm = c.thread; sm < SMS; sm += CONSUMERS) {
      const u32 own = scratch.ordinals[sm];
      int better = 0;
#pragma unroll 12
      for (int other = 0; other < SMS; other++) better += scratch.ordinals[other] > own || (scratch.ordinals[other] == own && other < sm);
      if (better == options.top_k - 1 && own) scratch.floor = own;
    }
    c.sync();
    floor = scratch.floor;
#pragma unroll 1
    for (int first = 0; first < VOCABULARY; first += 64 * CONSUMERS) {
      const Run<16> run(*this, first);
      u64 hits = 0;
#pragma unroll
      for (int k = 0; k < 64; k++) hits |= (u64)(run.ordinals[k] >= floor && run.id(k) < VOCABULARY) << k;
      u32 place = add_shared(&scratch.count, count_ones(hits));
      for (; hits && place < SAMPLE_LIST; hits &= hits - 1) scratch.ids[place++] = run.id(count_ones(~hits & (hits - 1)));
      sync_warp();
    }
    c.sync();
    listed = scratch.count <= SAMPLE_LIST ? scratch.count : 0;
#pragma unroll 1
    for (int first = 0; first < listed; first += CONSUMERS) {
      const int k = first + c.thread;
      scratch.ordinals[k] = load_relaxed(c.launch.arena + Op::ordinals(At{row, k < listed ? (int)scratch.ids[k] : 0}));
    }
  }

  // Raises the floor as far as leaves k logits at or above it, a byte of the ordinal at a time.
  DEVICE void keep_top_k() {
    u32 prefix = 0, target = options.top_k;
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
      scratch.bins[c.thread] = 0;
      c.sync();
      each([&](u32 ordinal, u32, bool in_play) {
        if (in_play && (ordinal ^ prefix) >> shift < BINS) add_shared(&scratch.bins[ordinal >> shift & (BINS - 1)], 1);
        sync_warp();
      });
      c.sync();
      // Every warp scans the bins from the top, eight to a lane.
      const int lowest = BINS - 8 * (c.lane + 1);
      const Quad quads[2] = {((const Quad*)scratch.bins)[lowest / 4], ((const Quad*)scratch.bins)[lowest / 4 + 1]};
      const u32* bins = (const u32*)quads;
      u32 sum = 0, above = 0, found = 0, passed = 0;
      for (int j = 0; j < 8; j++) sum += bins[j];
      for (int lanes = 1; lanes < 32; lanes *= 2) {
        const u32 other = shuffle_xor(sum, lanes);
        above += c.lane & lanes ? other : 0, sum += other;
      }
      for (int j = 7; j >= 0; above += bins[j--])
        if (above < target && above + bins[j] >= target) found = lowest + j, passed = above;
      prefix |= warp_max(found) << shift, target -= warp_max(passed);
      c.sync();
    }
    floor = prefix > floor ? prefix : floor;
  }

  // Whether the greater logits have less than top-p of the probability.
  DEVICE bool is_in_top_p(u32 candidate) {
    const float gain = options.top_p * 0x1p40f, loss = gain - 0x1p40f;
    float own = 0;
    u64 sum = 0;
    each([&](u32 ordinal, u32, bool in_play) {
      const float weight = in_play ? power_of_two(log2_weight(ordinal)) : 0, share = ordinal > candidate ? loss : gain;
      if (listed) sum += (long long)(weight * share);
      else own += weight * share;
    });
    sum += (long long)own;
    for (int lanes = 1; lanes < 32; lanes *= 2) sum += (u64)shuffle_xor((u32)(sum >> 32), lanes) << 32 | shuffle_xor((u32)sum, lanes);
    if (c.lane == 0) scratch.sums[c.warp] = sum;
    c.sync();
    sum = 0;
    for (const u64 share : scratch.sums) sum += share;
    return (long long)sum > 0;
  }

  // The best noisy logit among those above a beaten one. Without a top-k, each SM's pick names the best of its own logits.
  DEVICE Pick best_above(u32 beaten, float least) {
    Pick pick;
    if (!options.top_k) {
      for (int sm = c.thread; sm < SMS; sm += CONSUMERS) {
        const u32 id = load_relaxed(c.launch.arena + Op::picks(At{row, 2 * sm + 1})), ordinal = ordinal_at(id);
        if (ordinal > beaten && (!beaten || below_top(ordinal) >= least)) pick.offer(ordinal_of(below_top(ordinal) + gumbel(uniform(c, row, id))), id);
      }
      pick.settle_in_block(c);
      if (!beaten) return pick;
    }
    // The noise is at most -log(uniform). So few tokens could beat that pick, and only those need their logarithms.
    const float bar = (pick.ordinal ? logit_of(pick.ordinal) : from_bits(MINUS_INFINITY)) * LOG2_E - 1;
    each([&](u32 ordinal, u32 id, bool in_play) {
      const float noise = uniform(c, row, SPECULATES && !in_play ? 0 : id);  // a drafter looks its ids up, and this one may be anything
      if (RARELY(in_play && ordinal > beaten && noise <= power_of_two(log2_weight(ordinal) - bar)) && below_top(ordinal) >= least)
        pick.offer(ordinal_of(below_top(ordinal) + gumbel(noise)), id);
      sync_warp();
    });
    pick.settle_in_block(c);
    return pick;
  }

  DEVICE Pick draw() {
    const Pick best = Pick::best_of<SMS>(c, c.launch.arena + Op::picks(At{row, 0}));
    if (options.temperature == 0) return best;
    top = logit_of(best.ordinal), rate = fminf(divide(LOG2_E, options.temperature), 0x1p127f);
    if (top - top != 0) return {best.ordinal, NO_DRAW};  // it is NaN or infinite, so there is no distribution
    if (options.top_k) shortlist(), keep_top_k();
    const float least = logf(options.min_p);
    // Each try beats a greater logit than the last, and the greatest passes every filter.
#pragma unroll 1
    for (u32 beaten = 0;;) {
      const Pick pick = best_above(beaten, least);
      const u32 ordinal = ordinal_at(pick.id);
      // The threads vote, since after a wait that gave up they may see different logits.
      if (sync_threads_any<CONSUMERS>(ordinal <= beaten || ordinal >= best.ordinal)) return pick;
      if (!sync_threads_any<CONSUMERS>(below_top(ordinal) < least) && (options.top_p >= 1 || is_in_top_p(ordinal))) return pick;
      beaten = ordinal;
    }
  }
};

template <class Op> DEVICE void sample(Consumer& c, int start, int stop) {
  Op::wait(c);
#pragma unroll 1
  for (int row = start; row < stop; row++) {
    const Pick pick = c.chooses(row) ? Sampler<Op>(c, row).draw() : Pick{};
    if (c.thread == 0) pick.store(c.launch.arena + Op::output(At{row, 2 * row}));
    c.sync();
  }
  Op::signal(c);
}
