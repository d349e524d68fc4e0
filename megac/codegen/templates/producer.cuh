// One thread copies weights into the ring, in the order in which the consumers multiply them.
// It never waits for an activation, so it runs ahead across phases, layers and tokens.

// How a product is cut up. A task takes its rows in rounds, a round takes the columns in chunks, and
// a chunk takes the round's rows in tiles. A tile is two units: of one matrix, or one of each.
template <class Op> struct Tiling {
  static constexpr int STRIP = STRIP_BYTES / sizeof(typename Op::Weight::Bits);  // columns
  static constexpr int SLOT_COLUMNS = WARPS * STRIP;
  static constexpr int TILE_ROWS = 2 * UNIT_ROWS / Op::MATRICES;
  static constexpr int ROUND_ROWS = ROUND_DOTS / Op::MATRICES;
  static constexpr int CHUNKS = divide_up(Op::COLUMNS, Op::CHUNK);
};

struct Producer : Role {
  const u64 policy = evict_first_policy();
  Cursor oldest;
  int in_flight = 0;
  bool ended = false;

  DEVICE Producer(Shared& shared, const Launch& launch) : Role(shared, launch) {}

  DEVICE void land_oldest() {
    until(COPY, 0, [&] { return barrier_passed(&shared.full[oldest.slot], oldest.lap); });
    oldest.advance();
    in_flight--;
  }

  // False once the consumers have finished. Their waits are all bounded, so this one is too.
  DEVICE bool claim_slot() {
    if (in_flight == IN_FLIGHT) land_oldest();
    ended |= ring_failed;
    while (!ended && !barrier_passed(&shared.empty[cursor.slot], cursor.lap ^ 1)) ended = load_flag(&shared.finished);
    return !ended;
  }

  // A copy must not outlive its block.
  DEVICE void drain() {
    while (in_flight) land_oldest();
  }

  // A matrix of whole strips has a 3D map, which copies a unit at once. Any other has a 2D map.
  template <class Op> DEVICE void copy_unit(int unit, const TensorMap* map, int row, int column) {
    constexpr int STRIP = Tiling<Op>::STRIP;
    u8* to = shared.ring[cursor.slot] + unit * UNIT_BYTES;
    u64* full = &shared.full[cursor.slot];
    if constexpr (Op::COLUMNS % STRIP == 0) copy_strips(to, map, row, column / STRIP, full, policy);
    else {
      for (int strip = 0; strip < strips<Op>(column); strip++)
        copy_strip(to + strip * UNIT_ROWS * STRIP_BYTES, map, row, column + strip * STRIP, full, policy);
    }
  }

  template <class Op> static DEVICE int strips(int column) {
    constexpr int STRIP = Tiling<Op>::STRIP;
    return lesser(WARPS, divide_up(Op::COLUMNS % STRIP ? Op::COLUMNS - column : Op::COLUMNS, STRIP));
  }
};

template <class Op> DEVICE void product(Producer& p, int start, int stop) {
  typedef Tiling<Op> Cut;
  const TensorMap* first = p.launch.maps + Op::FIRST_MAP + p.layer;
  const TensorMap* second = p.launch.maps + Op::LAST_MAP + p.layer;
  for (int round = start; round < stop; round += Cut::ROUND_ROWS) {
    const int end = lesser(stop, round + Cut::ROUND_ROWS);
#pragma unroll 1
    for (int chunk = 0; chunk < Op::COLUMNS; chunk += Op::CHUNK) {
#pragma unroll 1
      for (int row = round; row < end; row += Cut::TILE_ROWS) {
        const int second_row = Op::MATRICES == 2 ? row : row + UNIT_ROWS, units = second_row < end ? 2 : 1;
#pragma unroll 1
        for (int column = chunk; column < lesser(Op::COLUMNS, chunk + Op::CHUNK); column += Cut::SLOT_COLUMNS) {
          if (!p.claim_slot()) return;
          barrier_expect(&p.shared.full[p.cursor.slot], units * p.strips<Op>(column) * UNIT_ROWS * STRIP_BYTES);
          p.copy_unit<Op>(0, first, row, column);
          if (units == 2) p.copy_unit<Op>(1, second, second_row, column);
          p.cursor.advance();
          p.in_flight++;
        }
      }
    }
  }
}

template <class Op> DEVICE void attention(Producer&, int, int) {}
template <class Op> DEVICE void map(Producer&, int, int) {}
template <class Op> DEVICE void sample(Producer&, int, int) {}
template <class Op> DEVICE void choose(Producer&, int, int) {}
