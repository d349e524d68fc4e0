// Rows of one or two matrices times a vector for each sequence.
//
// Warp w owns every WARPS-th strip of columns. It stages just those columns of the input, so staging
// needs no barrier, and it leaves its share of each dot product in shared memory for the epilogue.

// The tensor cores' second factor has eight columns. With one sequence they hold the parts of its
// input. With more they hold the sequences, and each part takes an instruction of its own.
constexpr int PASSES = BATCH == 1 ? 1 : PARTS;

// Adds this warp's strip of the current slot to its sums. Lane (row, quarter) takes 32 bytes of that
// row in both units. The order of columns within a strip is free, since both factors follow the same one.
template <class Op, int N> DEVICE void multiply_strip(const Consumer& c, int column, float (&sums)[N][4]) {
  typedef typename Op::Weight T;
  const int row = c.lane / 4, quarter = c.lane % 4;
  const Quad* weights = (const Quad*)(c.shared.ring[c.cursor.slot] + (c.warp * UNIT_ROWS + row) * STRIP_BYTES);
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int piece = 2 * quarter + half;
    const Quad a = weights[piece ^ row], b = weights[UNIT_BYTES / 16 + (piece ^ row)];
    if constexpr (Stager<Op>::SPLIT) {
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++) {
        const Quad x = ((const Quad*)Stager<Op>::staged(c, BATCH == 1 ? row % PARTS : pass, row % BATCH, column))[piece];
        T::mma(sums[half], a.word[0], b.word[0], a.word[1], b.word[1], x.word[0], x.word[1]);
        T::mma(sums[half], a.word[2], b.word[2], a.word[3], b.word[3], x.word[2], x.word[3]);
      }
    } else {
#pragma unroll
      for (int sequence = 0; sequence < BATCH; sequence++) {
        const Quad x = ((const Quad*)Stager<Op>::staged(c, 0, sequence, column))[piece];
#pragma unroll
        for (int j = 0; j < 4; j++) {
          sums[sequence][0] += from_bits(a.word[j]) * from_bits(x.word[j]);
          sums[sequence][1] += from_bits(b.word[j]) * from_bits(x.word[j]);
        }
      }
    }
  }
}

// Takes one tile's slots of one chunk from the ring, and adds the warp's share to the round's dot products.
// A tile of experts counts for the sequence that chose them alone.
template <class Op> DEVICE void multiply_tile(Consumer& c, int chunk, const float (&scales)[2], int tile, int chooser) {
  typedef Tiling<Op> Cut;
  float sums[Stager<Op>::SPLIT ? 2 : BATCH][4] = {};
  const int columns = lesser(Op::CHUNK, Op::COLUMNS - chunk), quarter = c.lane % 4;
#pragma unroll 1
  for (int column = 0; column < columns; column += Cut::SLOT_COLUMNS) {
    c.await_slot();
    const int own = column + c.warp * Cut::STRIP;
    if (Op::COLUMNS % Cut::SLOT_COLUMNS == 0 || own < columns) multiply_strip<Op>(c, own, sums);
    c.free_slot();
  }
#pragma unroll
  for (int unit = 0; unit < 2; unit++) {
    const auto add = [&](bool holds, int sequence, float dot) {
      if (!holds || (Op::CHOSEN > 0 && sequence != chooser)) return;
      float& share = c.shared.dots[c.warp][sequence][(2 * tile + unit) * UNIT_ROWS + c.lane / 4];
      share = chunk ? share + dot : dot;
    };
    if constexpr (Stager<Op>::SPLIT) {
      // Quarter q holds the products with columns 2q and 2q + 1.
      const float even = sums[0][2 * unit] + sums[1][2 * unit], odd = sums[0][2 * unit + 1] + sums[1][2 * unit + 1];
      if constexpr (BATCH == 1) add(quarter == 0, 0, (even + (PARTS == 3 ? odd + shuffle_xor(even, 1) : odd)) * scales[0]);
      else add(2 * quarter < BATCH, 2 * quarter, even * scales[0]), add(2 * quarter < BATCH, 2 * quarter + 1, odd * scales[1]);
    } else {
#pragma unroll
      for (int sequence = 0; sequence < BATCH; sequence++) add(quarter == 0, sequence, lane_sum<1, 4>(sums[sequence][unit]));
    }
  }
}

// A sequence's team finishes that sequence's rows. Their operands load while the round multiplies.
template <class Op> struct Finisher {
  static constexpr int ROWS = Tiling<Op>::ROUND_ROWS, N = divide_up(ROWS, TEAM);

  Consumer& c;
  const int stop;
  typename Op::Result results[N];
  Pick pick;

  DEVICE Finisher(Consumer& c, int stop) : c(c), stop(stop) {}

  template <class Action> DEVICE void each(int round, Action action) {
#pragma unroll
    for (int n = 0; n < N; n++) {
      const int k = n * TEAM + c.member();
      if (k < lesser(stop - round, ROWS)) action(results[n], At{c.sequence(), round + k}, k);
    }
  }
  DEVICE void prefetch(int round) { each(round, [&](auto& result, At at, int) { result.prefetch(c, at); }); }
  DEVICE void fetch(int round) { each(round, [&](auto& result, At at, int) { result.fetch(c, at); }); }
  DEVICE void settle(int round) {
    each(round, [&](auto& result, At at, int) { c.until(TAGS, 0, [&] { return refresh(c, result, at); }); });
  }

  DEVICE void finish(int round) {
    each(round, [&](auto& result, At at, int k) {
      const int first = Op::MATRICES == 2 ? k / UNIT_ROWS * 2 * UNIT_ROWS + k % UNIT_ROWS : k;
      float dots[Op::MATRICES] = {};
#pragma unroll
      for (int m = 0; m < Op::MATRICES; m++) {
#pragma unroll
        for (int w = 0; w < WARPS; w++) dots[m] += c.shared.dots[w][at.sequence][first + m * UNIT_ROWS];
      }
      const float y = result.value(at.i, 0, Totals<Op::TOTALS>(c, at.sequence).of, dots);
      if constexpr (Op::PICKS) take_logit<Op>(c, pick, at, y);
      else c.publish(Op::output(at), y, Op::tag(c));
    });
  }
};

template <class Op> DEVICE void product(Consumer& c, int start, int stop) {
  typedef Tiling<Op> Cut;
  Finisher<Op> finisher(c, stop);
  const auto wait_and_fetch = [&] { Op::wait(c), finisher.fetch(start); };
  finisher.prefetch(start);

  float scales[2] = {1, 1};
  if (Op::PICKS && start == stop) Op::wait(c);
  else if constexpr (Cut::CHUNKS == 1) stage_whole<Op>(c, scales, wait_and_fetch);
  else sum_early_totals<Op>(c, wait_and_fetch);
  // An early signal goes before one of the last tiles, or before the epilogue. Only a tile that has been
  // taken proves that the producer has read a route.
  constexpr int LAST_CHUNK = (Cut::CHUNKS - 1) * Op::CHUNK;
  constexpr int EARLY_TILES = Op::CHOSEN ? 0 : greater(Op::EARLY - 1, 0) / divide_up(Op::COLUMNS - LAST_CHUNK, Cut::SLOT_COLUMNS);
#pragma unroll 1
  for (int round = start; round < stop; round += Cut::ROUND_ROWS) {
    const int tiles = divide_up(lesser(stop - round, Cut::ROUND_ROWS), Cut::TILE_ROWS);
    const bool last = round + Cut::ROUND_ROWS >= stop;
#pragma unroll 1
    for (int chunk = 0; chunk < Op::COLUMNS; chunk += Op::CHUNK) {
      if constexpr (Cut::CHUNKS > 1) {
        if constexpr (BATCH > 1) c.find_self();
        const bool first = Op::EARLY_TOTALS == 0 && round == start && chunk == 0;
        stage_chunk<Op>(c, chunk, round == start, scales, [&] { if (first) wait_and_fetch(); });
      }
      if (round == start && chunk == 0) c.mark(FED);
#pragma unroll 1
      for (int tile = 0; tile < tiles; tile++) {
        if (EARLY_TILES && last && chunk == LAST_CHUNK && tile == greater(tiles - EARLY_TILES, 0)) finisher.settle(round), c.sync(), Op::signal(c);
#pragma unroll 1
        for (int sequence = 0; Cut::has_tiles(c, sequence); sequence++) multiply_tile<Op>(c, chunk, scales, tile, sequence);
      }
    }
    finisher.settle(round);
    c.sync();
    if (Op::EARLY && !EARLY_TILES && last) Op::signal(c);
    finisher.finish(round);
    finisher.prefetch(round + Cut::ROUND_ROWS), finisher.fetch(round + Cut::ROUND_ROWS);
    c.sync();
  }
  if constexpr (Op::PICKS) publish_pick<Op>(c, finisher.pick);
  if (!Op::EARLY || start == stop) Op::signal(c);
}
