// A warp's share of a tile of weights, times the staged input.

// The tensor cores' second factor has eight columns. With one batch row they hold the parts of its
// input. With more they hold the batch rows, and each part takes an instruction of its own.
constexpr int PASSES = BATCH == 1 ? 1 : PARTS;

// UNITS of a slot's two units, as the tensor cores take them.
template <class Op> struct Squares {
  static constexpr int UNITS = Op::MATRICES == 1 && Op::MOST_ROWS <= Tiling<Op>::UNIT ? 1 : 2;
  u32 squares[2 * UNITS][4] = {};  // by 16-byte piece, then by unit

  // The task has `rows` rows from this tile on.
  DEVICE void load(const Consumer& c, int slot, int rows) {
    if constexpr (Op::Weight::LOSSLESS) {
      u32 pairs[UNITS][8];
      Lossless::decode(pairs, c.shared.ring[slot] + c.warp / 2 * RECORD_BYTES, UNIT_BYTES, c.warp % 2, c.lane, [&](int unit) {
        const bool landed = !c.ring_failed() && (!unit || Op::MATRICES == 2 || rows > UNIT_ROWS);
        return landed ? c.shared.addresses[unit ? Op::last_scales(c) : Op::first_scales(c)] : 0;
      });
#pragma unroll
      for (int k = 0; k < 8 * UNITS; k++) squares[k / 4][k % 4] = pairs[k % UNITS][k / UNITS];
    } else {
      const int row = c.lane % 8, unit = c.lane / 8 % UNITS;
      const u8* from = c.shared.ring[slot] + unit * UNIT_BYTES + (c.warp * UNIT_ROWS + row) * STRIP_BYTES;
#pragma unroll
      for (int k = 0; k < 2 * UNITS; k++) load_squares<false>(squares[k], from + ((k * 4 + c.lane / 8) / UNITS ^ row) * 16);
    }
  }
  DEVICE u32 square(int piece, int unit) const { return unit < UNITS ? squares[piece * UNITS / 4][piece * UNITS % 4 + unit] : 0; }
};

// A warp's strip of one slot, in registers, by the bytes of a column. Its sums are of PLANES runs of eight rows.
template <class Op, int ITEM = sizeof(typename Op::Weight::Bits)> struct Strip : Squares<Op> {
  using Squares<Op>::square;
  static constexpr int SUMS = 2, PLANES = Squares<Op>::UNITS;

  static DEVICE float sum(const float (&sums)[SUMS][4], int plane, int j) { return sums[0][2 * plane + j] + sums[1][2 * plane + j]; }

  // The staged input from this column on, which serves every tile.
  struct Factor { u32 x[2 * PASSES][4]; };
  static DEVICE Factor factor(const Consumer& c, int column) {
    Factor found;
#pragma unroll
    for (int k = 0, row = c.lane % 8; k < 2 * PASSES; k++)
      load_squares<false>(found.x[k], Stager<Op>::staged(c, BATCH == 1 ? row % PARTS : k / 2, row % BATCH, column + k % 2 * 32 + c.lane / 8 * 8));
    return found;
  }

  DEVICE void multiply(const Consumer&, const Factor& factor, float (&sums)[SUMS][4]) const {
#pragma unroll
    for (int k = 0; k < 2 * PASSES; k++) {
#pragma unroll
      for (int j = 0, piece = k % 2 * 4; j < 4; j += 2, piece += 2)
        Op::Weight::mma(sums[k % 2], square(piece, 0), square(piece, 1), square(piece + 1, 0), square(piece + 1, 1), factor.x[k][j], factor.x[k][j + 1]);
    }
  }
};

// A lane's word of a piece holds four columns' codes.
template <class Op> struct Strip<Op, 1> : Squares<Op> {
  typedef typename Op::Weight T;
  static constexpr int PLANES = Squares<Op>::UNITS * T::DEPTH, SUMS = divide_up(PLANES, 2), GROUPS = Scaling<Op>::GROUPS;
  // Each instruction waits for the last one on the same sum. With several passes, one chain would be the limit.
  static constexpr int CHAINS = PASSES > 1 && SUMS == 1 && GROUPS <= 2 ? 2 : 1;
  u32 scales[Scaling<Op>::ROW_WORDS][2 * SUMS] = {};

  static DEVICE float sum(const float (&sums)[SUMS][4], int plane, int j) { return sums[plane / 2][plane % 2 * 2 + j]; }

  DEVICE void load(const Consumer& c, int slot, int rows) {
    Squares<Op>::load(c, slot, rows);
#pragma unroll
    for (int k = 0; k < Scaling<Op>::ROW_WORDS * PLANES; k++) {
      const int word = k / PLANES, plane = k % PLANES, row = plane % T::DEPTH * UNIT_ROWS + c.lane / 4;
      scales[word][plane] = c.shared.scales(slot, plane / T::DEPTH)[Scaling<Op>::place(c.warp) + word * Tiling<Op>::UNIT + row];
    }
  }

  static DEVICE int factor(const Consumer&, int column) { return column; }

  DEVICE void multiply(const Consumer& c, int column, float (&sums)[SUMS][4]) const {
    Quad x[PASSES];  // for two pieces
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      const auto& words = scales[group / T::WORD_GROUPS];
      float dots[CHAINS][SUMS][4] = {};
#pragma unroll
      for (int piece = group * 8 / GROUPS; piece < (group + 1) * 8 / GROUPS; piece++) {
        const auto pair = [&](int plane, int byte) {
          return plane < PLANES ? T::pair(this->square(piece, plane / T::DEPTH), byte, plane % T::DEPTH, words[plane]) : 0;
        };
#pragma unroll
        for (int k = 0; k < PASSES * SUMS; k++) {
          const int row = c.lane / 4, pass = k / SUMS, m = k % SUMS, own = piece % 2 * 2;
          if (!m && !own) x[pass] = *(const Quad*)Stager<Op>::staged(c, BATCH == 1 ? row % PARTS : pass, row % BATCH, column + Stager<Op>::place_of(piece, c.lane % 4));
          T::mma(dots[pass % CHAINS][m], pair(2 * m, 0), pair(2 * m + 1, 0), pair(2 * m, 1), pair(2 * m + 1, 1), x[pass].word[own], x[pass].word[own + 1]);
        }
      }
#pragma unroll
      for (int k = 0; k < 2 * PLANES; k++)
        sums[k / 4][k % 4] += tree_sum<CHAINS>([&](int chain) { return dots[chain][k / 4][k % 4]; }) * T::scale(words[k / 2], group);
    }
  }
};

// In fp32, lane (row, quarter) takes 32 bytes of that row in both units.
template <class Op> struct Strip<Op, 4> {
  static constexpr int SUMS = BATCH, PLANES = 2;
  Quad pieces[2][PLANES] = {};

  DEVICE void load(const Consumer& c, int slot, int) {
    const Quad* from = (const Quad*)(c.shared.ring[slot] + (c.warp * UNIT_ROWS + c.lane / 4) * STRIP_BYTES);
#pragma unroll
    for (int k = 0; k < 4; k++) pieces[k / 2][k % 2] = from[k % 2 * UNIT_BYTES / 16 + ((c.lane % 4 * 2 + k / 2) ^ c.lane / 4)];
  }

  static DEVICE int factor(const Consumer&, int column) { return column; }

  DEVICE void multiply(const Consumer& c, int column, float (&sums)[SUMS][4]) const {
#pragma unroll
    for (int k = 0; k < 2 * BATCH; k++) {
      const Quad x = ((const Quad*)Stager<Op>::staged(c, 0, k / 2, column))[c.lane % 4 * 2 + k % 2];
#pragma unroll
      for (int j = 0; j < 8; j++) sums[k / 2][j % 2] += from_bits(pieces[k % 2][j % 2].word[j / 2]) * from_bits(x.word[j / 2]);
    }
  }
};

// Adds the warp's share of a tile to the round's dot products. A tile of experts counts only for its `choosers`, a bit for each batch row.
template <class Op> DEVICE void add_dots(const Consumer& c, const float (&sums)[Strip<Op>::SUMS][4], const float (&scales)[2], bool begun, int tile, u32 choosers) {
  const int quarter = c.lane % 4;
#pragma unroll
  for (int plane = 0; plane < Strip<Op>::PLANES; plane++) {
    const auto add = [&](bool holds, int batch_row, float dot) {
      if (!holds || (BATCH > 1 && Op::CHOSEN > 0 && !Op::SHARED_ROWS && !(choosers >> batch_row & 1))) return;
      float& share = c.shared.dots[c.warp][batch_row][2 * tile * Tiling<Op>::UNIT + plane * UNIT_ROWS + c.lane / 4];
      share = begun ? share + dot : dot;
    };
    if constexpr (Stager<Op>::SPLIT) {
      // Quarter q holds the products with columns 2q and 2q + 1.
      const float even = Strip<Op>::sum(sums, plane, 0), odd = Strip<Op>::sum(sums, plane, 1);
      if constexpr (BATCH == 1) add(quarter == 0, 0, (even + (PARTS == 3 ? odd + shuffle_xor(even, 1) : odd)) * scales[0]);
      else add(2 * quarter < BATCH, 2 * quarter, even * scales[0]), add(2 * quarter < BATCH, 2 * quarter + 1, odd * scales[1]);
    } else {
#pragma unroll
      for (int batch_row = 0; batch_row < BATCH; batch_row++) add(quarter == 0, batch_row, lane_sum<1, 4>(sums[batch_row][plane]));
    }
  }
}

// Takes one tile's slots of one chunk from the ring, but for the `held` columns. The task has `rows` rows from this round on.
template <class Op> DEVICE void multiply_tile(Consumer& c, int chunk, const float (&scales)[2], int rows, int tile, u32 choosers, int held = 0) {
  typedef Tiling<Op> Cut;
  float sums[Strip<Op>::SUMS][4] = {};
  const int columns = lesser(Op::CHUNK, Op::COLUMNS - chunk);
#pragma unroll 1
  for (int column = held; column < columns; column += Cut::SLOT_COLUMNS) {
    c.await_slot();
    const int own = column + c.warp * Cut::STRIP;
    Strip<Op> strip;
    if (Op::COLUMNS % Cut::SLOT_COLUMNS == 0 || own < columns) strip.load(c, c.cursor.slot, rows - tile * Cut::TILE_ROWS), strip.multiply(c, strip.factor(c, own), sums);
    c.free_slot();
  }
  add_dots<Op>(c, sums, scales, chunk || held || Op::SHARED_COLUMNS, tile, choosers);
}

// A task's first tiles, or the start of one, taken from the ring before the wait for the input. Once that comes, little is left to do.
template <class Op> struct HeldTiles {
  typedef Tiling<Op> Cut;
  static constexpr int TILE_SLOTS = divide_up(Op::COLUMNS, Cut::SLOT_COLUMNS), SLOTS = greater(1, lesser(TILE_SLOTS, Op::HELD)), TILES = Op::HELD / SLOTS;
  static constexpr int WHOLE_TILES = Op::HELD / TILE_SLOTS, PART_COLUMNS = Op::HELD % TILE_SLOTS * Cut::SLOT_COLUMNS;
  Strip<Op> strips[greater(TILES * SLOTS, 1)];
  float sums[greater(TILES, 1)][Strip<Op>::SUMS][4] = {};

  DEVICE void take(Consumer& c, int rows) {
    if constexpr (TILES > 0) {
      const int count = lesser(TILES, divide_up(rows, Cut::TILE_ROWS)) * SLOTS;
      c.set_urgent(!Op::AFTER_ATTENTION), c.await_slots(count);  // an input from attention is still far off
#pragma unroll
      for (int k = 0; k < TILES * SLOTS; k++)
        if ((k < SLOTS || k < count) && column(c, k) < Op::COLUMNS) strips[k].load(c, c.cursor.ahead(k).slot, rows - k / SLOTS * Cut::TILE_ROWS);
      c.free_slots(count), c.set_urgent(false);
    }
  }
  static DEVICE int column(const Consumer& c, int k) { return k % SLOTS * Cut::SLOT_COLUMNS + c.warp * Cut::STRIP; }

  // What was not loaded is zero, and so is the input past its last column.
  DEVICE void multiply(const Consumer& c) {
#pragma unroll
    for (int k = 0; k < SLOTS * (TILES > 0); k++) {
      const auto factor = Strip<Op>::factor(c, column(c, k));
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) strips[tile * SLOTS + k].multiply(c, factor, sums[tile]);
    }
  }
  DEVICE void add(const Consumer& c, const float (&scales)[2]) const {
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) add_dots<Op>(c, sums[tile], scales, false, tile, 0);
  }
};
