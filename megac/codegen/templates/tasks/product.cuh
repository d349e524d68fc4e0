// Rows of one or two matrices times a vector for each row of the step. Here the latter is a `batch_row`.
//
// Warp w owns every WARPS-th strip of columns. It stages just those columns of the input, so staging
// needs no barrier, and it leaves its share of each dot product in shared memory for the epilogue.

// Each team finishes the results of its own batch row. Their operands load while the round multiplies.
template <class Op> struct Finisher {
  static constexpr int ROWS = Tiling<Op>::ROUND_ROWS, N = divide_up(ROWS, TEAM);

  Consumer& c;
  const int stop;
  typename Op::Result results[N];
  Picker<Op> picker;

  DEVICE Finisher(Consumer& c, int stop) : c(c), stop(stop) {}

  template <class Action> DEVICE void each(int round, Action action) {
#pragma unroll
    for (int n = 0; n < N; n++) {
      const int k = n * TEAM + c.member();
      const int i = element(round + k);
      if (k < lesser(stop - round, ROWS) && (!Op::SHARED_ROWS || i >= 0)) action(results[n], At{c.own_row(), i}, k);
    }
  }
  // The result that a matrix row gives this team. A listed expert's gives none, or -1, unless the team's batch row chose it.
  DEVICE int element(int row) const {
    if constexpr (Op::SHARED_ROWS) {
      int found = -1;
#pragma unroll
      for (int place = 0; place < Op::CHOSEN; place++)
        if (c.shared.listed_at[c.own_row() * CHOSEN + place] == row / Op::CHOSEN_ROWS) found = place * Op::CHOSEN_ROWS + row % Op::CHOSEN_ROWS;
      return found;
    } else return row;
  }
  DEVICE void prefetch(int round) { each(round, [&](auto& result, At at, int) { result.prefetch(c, at); }); }
  DEVICE void fetch(int round) { each(round, [&](auto& result, At at, int) { result.fetch(c, at); }); }
  DEVICE void settle(int round) {
    if constexpr (Op::Result::TAGGED) gather<true>(c, [&](auto action) { each(round, [&](auto& result, At at, int) { action(result, at); }); });
  }

  DEVICE void finish(int round) {
    each(round, [&](auto& result, At at, int k) {
      constexpr int UNIT = Tiling<Op>::UNIT;
      const int first = Op::MATRICES == 2 ? k / UNIT * 2 * UNIT + k % UNIT : k;
      float dots[Op::MATRICES] = {};
#pragma unroll
      for (int m = 0; m < Op::MATRICES; m++) dots[m] = tree_sum<WARPS>([&](int w) { return c.shared.dots[w][at.row][first + m * UNIT]; });
      if constexpr (Op::EXCHANGED && !Op::PICKS) {
#pragma unroll
        for (int m = 0; m < Op::MATRICES; m++) Exchange<Op>::send(c, word_of(at, m), to_bits(dots[m]));
      } else {
        const float y = result.value(at.i, 0, Totals<Op::TOTALS>(c, at.row).of, dots);
        if constexpr (Op::EXCHANGED) Exchange<Op>::send(c, at, to_bits(y));
        else if constexpr (Op::PICKS) picker.take(c, at, y);
        else c.put<Op>(at, y);
      }
    });
    if constexpr (Op::EXCHANGED) receive(round);
  }

  static DEVICE At word_of(At at, int matrix) { return At{at.row, at.i * Op::MATRICES + matrix}; }

  // The ranks' dot products, whose sum is the all-reduce; or the head's logits, of which every rank takes all.
  DEVICE void receive(int round) {
#pragma unroll
    for (int n = 0; n < N; n++) {
      const int k = n * TEAM + c.member();
      const At at{c.own_row(), round + k};
      const bool active = k < lesser(stop - round, ROWS);
      if constexpr (Op::PICKS) {
        const Exchange<Op> logits(c, at, active);
#pragma unroll 1
        for (int rank = 0; rank < RANKS; rank++) {
          const int id = lesser(rank * Op::EXCHANGED, VOCABULARY - Op::EXCHANGED) + at.i;
          if (active && id >= rank * Op::EXCHANGED) picker.take(c, At{at.row, id}, logits[rank]);
        }
      } else {
        float dots[Op::MATRICES];
#pragma unroll
        for (int m = 0; m < Op::MATRICES; m++) dots[m] = Exchange<Op>(c, word_of(at, m), active).sum();
        if (active) c.put<Op>(at, results[n].value(at.i, 0, Totals<Op::TOTALS>(c, at.row).of, dots));
      }
    }
  }
};

template <class Op> DEVICE void product(Consumer& c, int start, int stop) {
  typedef Tiling<Op> Cut;
  typedef HeldTiles<Op> Held;
  constexpr bool ONE_ROUND = Op::MOST_ROWS <= Cut::ROUND_ROWS, ALL_HELD = Op::MOST_ROWS <= Held::WHOLE_TILES * Cut::TILE_ROWS;
  Op::peek(c);
  Finisher<Op> finisher(c, stop);
  const auto tiles = [&](int round) { return Cut::tiles(stop - round); };
  const auto is_last = [&](int round) { return ONE_ROUND || round + Cut::ROUND_ROWS >= stop; };
  Held held;
  const auto wait_and_fetch = [&] { held.take(c, stop - start), Op::wait(c), finisher.fetch(start); };
  finisher.prefetch(start);

  // An early signal goes before the held slots, before one of the last tiles, or before the epilogue. Only a tile that has been
  // taken proves that the producer has read a route.
  constexpr int LAST_CHUNK = (Cut::CHUNKS - 1) * Op::CHUNK, LAST_SLOTS = divide_up(Op::COLUMNS - LAST_CHUNK, Cut::SLOT_COLUMNS);
  constexpr bool EARLY_TILES = !Op::CHOSEN && LAST_SLOTS < Op::EARLY;
  bool signalled = false;
  const auto signal_before = [&](int round, int taken) {
    if (signalled || !is_last(round) || !(ALL_HELD || tiles(round) * LAST_SLOTS - taken < Op::EARLY)) return;
    finisher.settle(round), c.sync(), Op::signal(c), signalled = true;
  };

  float scales[2] = {1, 1};
  if (Op::PICKS && start == stop) Op::wait(c);
  else {
    if constexpr (Cut::CHUNKS == 1) {
      stage_whole<Op>(c, scales, wait_and_fetch, [&] {
        if constexpr (Op::HELD > 0 && Op::EARLY > 1) signal_before(start, Op::HELD);
        held.multiply(c);
      });
      held.add(c, scales), c.set_urgent(true);
    } else sum_early_totals<Op>(c, wait_and_fetch);
#pragma unroll 1
    for (int round = start;; round += Cut::ROUND_ROWS) {
#pragma unroll 1
      for (int chunk = 0; chunk < Op::COLUMNS && !ALL_HELD; chunk += Op::CHUNK) {
        if constexpr (Cut::CHUNKS > 1) {
          if constexpr (BATCH > 1) c.find_self();
          const bool first = Op::EARLY_TOTALS == 0 && round == start && chunk == 0;
          stage_chunk<Op>(c, chunk, round == start, scales, [&] { if (first) wait_and_fetch(); });
          if (round == start && chunk == 0) c.mark(FED), c.set_urgent(true);
        }
#pragma unroll 1
        for (int batch_row = 0; Cut::has_tiles(c, batch_row); batch_row++) {
#pragma unroll 1
          for (int tile = round == start ? Held::WHOLE_TILES : 0; tile < tiles(round); tile++) {
            if (EARLY_TILES && chunk == LAST_CHUNK) signal_before(round, tile * LAST_SLOTS);
            multiply_tile<Op>(c, chunk, scales, stop - round, tile, 1 << batch_row, round == start && tile == 0 ? Held::PART_COLUMNS : 0);
          }
        }
      }
      finisher.settle(round);
      c.sync();
      if (Op::EARLY && !signalled && is_last(round)) Op::signal(c), signalled = true;
      finisher.finish(round);
      if (!ONE_ROUND) finisher.prefetch(round + Cut::ROUND_ROWS), finisher.fetch(round + Cut::ROUND_ROWS);
      c.sync();
      if (is_last(round)) break;
    }
  }
  if constexpr (Op::PICKS) finisher.picker.publish(c);
  if (!signalled) Op::signal(c);
}

template <class Op> struct Unsignalled : Op {
  static constexpr int EARLY = 0;
  static DEVICE void signal(Consumer&) {}
};

// Each block of rows stages an input of its own: a head's part of it in latent attention, or all of it in an expert's activation order.
template <class Op> DEVICE void blocks(Consumer& c, int start, int stop) {
#pragma unroll 1
  for (int row = start; row < stop; row = block_end<Op>(row, stop)) {
    c.block = row / Op::BLOCK_ROWS;
    product<Unsignalled<Op>>(c, row, block_end<Op>(row, stop));
  }
  Op::signal(c);
}
