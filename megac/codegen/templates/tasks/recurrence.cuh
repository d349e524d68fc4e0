// The gated delta rule for a tile: TILE_COLUMNS of a head's values, each with its own column of the state S.
//
// S cannot be cut back, so in memory it lags by one step. A step *logs* what each of its rows adds to S. The next one
// replays the entries that lie below its own first position, which drops rejected drafts, and only then stores S.
//
// A pass's state is S as [head][value][key], and then each tile's log as [LOGGED] entries. Eight lanes hold a column,
// each in runs of four keys, and a thread has a share of two columns.

template <class Op> struct Recurrer {
  static constexpr int KEYS = Op::KEY_SIZE, VALUES = Op::VALUE_SIZE, HEAD_TILES = divide_up(VALUES, TILE_COLUMNS);
  static constexpr int LANES = 8, RUNS = divide_up(KEYS, 4 * LANES), COLUMNS = TILE_COLUMNS * LANES / CONSUMERS;
  static constexpr int DIMS = divide_up(KEYS, 32);  // of a query or a key, for each lane of the warp that computes it

  struct alignas(16) Entry {
    float key[KEYS], update[TILE_COLUMNS], decay;
    int position;
    float rate, unused;  // until a row has run, `update` holds its values
  };
  struct Room {
    Entry logged[LOGGED], fresh[BATCH];
    alignas(16) float queries[BATCH][KEYS];
  };
  static_assert(sizeof(Room) <= STAGING_BYTES, "the schedule counted too little room for a recurrence");
  static constexpr int ENTRY_QUADS = sizeof(Entry) / 16, QUADS = divide_up(LOGGED * ENTRY_QUADS, CONSUMERS);

  Consumer& c;
  Room& room = *(Room*)c.shared.staging;
  const int tile, head = tile / HEAD_TILES, first_value = tile % HEAD_TILES * TILE_COLUMNS;
  Quad state[COLUMNS][RUNS], log[QUADS];

  DEVICE Recurrer(Consumer& c, int tile) : c(c), tile(tile) {}

  DEVICE int column(int n) const { return n * (CONSUMERS / LANES) + c.thread / LANES; }
  DEVICE int key(int run) const { return 4 * (run * LANES + c.lane % LANES); }
  DEVICE bool has_column(int n) const { return VALUES % TILE_COLUMNS == 0 || first_value + column(n) < VALUES; }
  DEVICE bool has_run(int run) const { return KEYS % (4 * LANES) == 0 || key(run) < KEYS; }
  DEVICE int element(int column) const { return head * VALUES + lesser(first_value + column, VALUES - 1); }

  DEVICE u32* state_of(int row, int n, int run) const { return c.sequence(row).state + Op::state(c) + element(column(n)) * KEYS + key(run); }
  DEVICE u32* log_of(int row) const { return c.sequence(row).state + Op::state(c) + Op::HEADS * VALUES * KEYS + tile * LOGGED * 4 * ENTRY_QUADS; }

  template <class Action> DEVICE void each(Action action) {
#pragma unroll
    for (int k = 0; k < COLUMNS * RUNS; k++) action(state[k / RUNS][k % RUNS].word, k / RUNS, k % RUNS);
  }

  // For the run that starts at this row. At position 0 the state is zero, whatever the memory holds.
  DEVICE void load(int row) {
    const bool exists = c.advances(row) && c.row(row).position > 0;
    const int entries = BATCH == 1 && !SPECULATES && c.step > 0 ? 1 : LOGGED;  // a lone row follows one of its own
    each([&](u32* words, int n, int run) {
      *(Quad*)words = {};
      if (exists && has_column(n) && has_run(run)) load_relaxed4(words, state_of(row, n, run));
    });
#pragma unroll
    for (int k = 0; k < QUADS; k++) {
      log[k] = {};
      if (exists && k * CONSUMERS + c.thread < entries * ENTRY_QUADS) load_relaxed4(log[k].word, log_of(row) + 4 * (k * CONSUMERS + c.thread));
    }
  }

  // A warp computes a query or a key, with its sums.
  template <class Formula> DEVICE void stage_vector(Formula (&formulas)[DIMS], int first, float* to) {
    const auto place = [&](int d) { return first + lesser(32 * d + c.lane, KEYS - 1); };
    float totals[Formula::TOTALS + 1] = {};
#pragma unroll
    for (int k = 0; k < Formula::TOTALS; k++) {
      float sum = 0;
#pragma unroll
      for (int d = 0; d < DIMS; d++) sum += 32 * d + c.lane < KEYS ? formulas[d].term(k, place(d), 0, totals) : 0;
      totals[k] = lane_sum(sum);
    }
#pragma unroll
    for (int d = 0; d < DIMS; d++)
      if (32 * d + c.lane < KEYS) to[32 * d + c.lane] = formulas[d].value(place(d), 0, totals, nullptr);
  }

  // Each team computes its row's operands. Its warps share the four parts: query, key, values, and decay with rate.
  // `ready` runs between the loads that need no wait and those that do.
  template <class Ready> DEVICE void stage(Ready ready) {
    const int row = c.own_row(), first = head / (Op::HEADS / Op::GROUPS) * KEYS;
    const auto takes = [&](int part) { return c.warp % (TEAM / 32) == part % (TEAM / 32); };
    typename Op::Query queries[DIMS];
    typename Op::Key keys[DIMS];
    typename Op::Value values[TILE_COLUMNS / 32];
    typename Op::Decay decay;
    typename Op::Rate rate;
    const auto each_formula = [&](auto action) {
#pragma unroll
      for (int d = 0; d < DIMS; d++) {
        const At at = {row, first + lesser(32 * d + c.lane, KEYS - 1)};
        if (takes(0)) action(queries[d], at);
        if (takes(1)) action(keys[d], at);
      }
#pragma unroll
      for (int n = 0; n < TILE_COLUMNS / 32; n++)
        if (takes(2)) action(values[n], At{row, element(32 * n + c.lane)});
      if (takes(3)) action(decay, At{row, head}), action(rate, At{row, head});
    };
    each_formula([&](auto& formula, At at) { formula.prefetch(c, at); });
    ready();
    gather(c, each_formula);
    c.mark(FED);
    Entry& entry = room.fresh[row];
    if (takes(0)) stage_vector(queries, first, room.queries[row]);
    if (takes(1)) stage_vector(keys, first, entry.key);
#pragma unroll
    for (int n = 0; n < TILE_COLUMNS / 32; n++)
      if (takes(2)) entry.update[32 * n + c.lane] = values[n].value(element(32 * n + c.lane), 0, nullptr, nullptr);
    if (takes(3) && c.lane == 0) {
      entry.decay = expf(decay.value(head, 0, nullptr, nullptr)), entry.rate = rate.value(head, 0, nullptr, nullptr);
      entry.position = c.row(row).position;
    }
  }

  DEVICE Quad run_of(const float* vector, int run) const { return has_run(run) ? *(const Quad*)(vector + key(run)) : Quad{}; }

  // Each column of S times a vector, in all of that column's lanes.
  DEVICE void multiply(float (&dots)[COLUMNS], const float* vector) {
    float sums[COLUMNS][4] = {};
    each([&](u32* words, int n, int run) {
      const Quad x = run_of(vector, run);
#pragma unroll
      for (int j = 0; j < 4; j++) sums[n][j] += from_bits(words[j]) * from_bits(x.word[j]);
    });
#pragma unroll
    for (int n = 0; n < COLUMNS; n++) dots[n] = lane_sum<1, LANES>((sums[n][0] + sums[n][1]) + (sums[n][2] + sums[n][3]));
  }

  // A replay must round as the row itself did, so the multiply-add is spelled out.
  template <class Update> DEVICE void advance(const Entry& entry, Update update) {
    each([&](u32* words, int n, int run) {
      const Quad x = run_of(entry.key, run);
#pragma unroll
      for (int j = 0; j < 4; j++) words[j] = to_bits(fmaf(from_bits(x.word[j]), update(n), entry.decay * from_bits(words[j])));
    });
  }

  DEVICE void take_row(int row, float (&updates)[COLUMNS]) {
    const Entry& entry = room.fresh[row];
    float known[COLUMNS] = {}, results[COLUMNS];
    if constexpr (Op::CORRECTS) multiply(known, entry.key);
#pragma unroll
    for (int n = 0; n < COLUMNS; n++) updates[n] = entry.rate * (entry.update[column(n)] - entry.decay * known[n]);
    advance(entry, [&](int n) { return updates[n]; });
    multiply(results, room.queries[row]);
#pragma unroll
    for (int n = 0; n < COLUMNS; n++)
      if (c.lane % LANES == 0 && has_column(n)) c.publish(Op::output(At{row, element(column(n))}), results[n], Op::tag(c));
  }

  // After `load`, it replays the log. A dead row is a run by itself, whose state is zero and is not kept.
  DEVICE void catch_up(int first) {
#pragma unroll
    for (int k = 0; k < QUADS; k++)
      if (k * CONSUMERS + c.thread < LOGGED * ENTRY_QUADS) ((Quad*)room.logged)[k * CONSUMERS + c.thread] = log[k];
    c.sync();
    const bool keeps = c.advances(first);
    const int behind = keeps ? lesser(c.row(first).position - room.logged[0].position, LOGGED) : 0;
#pragma unroll 1
    for (int k = 0; k < behind; k++) advance(room.logged[k], [&](int n) { return room.logged[k].update[column(n)]; });
    each([&](u32* words, int n, int run) {
      if (keeps && has_column(n) && has_run(run)) store_relaxed4(state_of(first, n, run), words);
    });
  }

  // It begins and ends with a sync.
  DEVICE void take_run(int first, int count) {
    const bool keeps = c.advances(first);
    c.sync();
#pragma unroll 1
    for (int row = first; row < first + count; row++) {
      float updates[COLUMNS];
      take_row(row, updates);  // its shuffles follow every lane's read of the values
#pragma unroll
      for (int n = 0; n < COLUMNS; n++)
        if (c.lane % LANES == 0) room.fresh[row].update[column(n)] = updates[n];
    }
    c.sync();
#pragma unroll
    for (int k = 0; k < divide_up(BATCH * ENTRY_QUADS, CONSUMERS); k++) {
      const int quad = k * CONSUMERS + c.thread;
      if (keeps && quad < count * ENTRY_QUADS) store_relaxed4(log_of(first) + 4 * quad, ((const Quad*)(room.fresh + first))[quad].word);
    }
    c.sync();
  }

  // The first run's state needs no operands, so it is made ready while those are still being computed.
  DEVICE void take(bool waits) {
    load(0), stage([&] { if (catch_up(0), waits) Op::wait(c); });
#pragma unroll 1
    for (int first = 0, count; first < BATCH; first += count) {
      count = BATCH == 1 ? 1 : greater(c.row(first).count, 1);
      if (first) load(first), catch_up(first);
      take_run(first, count);
    }
  }
};

template <class Op> DEVICE void recurrence(Consumer& c, int start, int stop) {
#pragma unroll 1
  for (int tile = start; tile < stop; tile++) c.find_self(), Recurrer<Op>(c, tile).take(tile == start);
  Op::signal(c);
}
