// A product's input: computed a chunk at a time, for every row of the step, and laid out in shared memory.

// The number of a row's expert, as a formula over the places among the chosen.
template <class Op> struct ExpertNumber {
  Words<1, false> word;
  bool stale;

  DEVICE void fetch(const Consumer& c, At at) { word.load(c.launch.arena + Op::route(At{at.row, Op::CHOSEN}), at.i, [](u32 k) { return k; }); }
  DEVICE bool fresh(const Consumer& c) const { return !Op::ROUTE_TAGGED || word.tagged(Op::route_tag(c)); }
  DEVICE int value() const { return expert_in<Op>(word[0]); }
};

template <class Op> struct Stager {
  typedef typename Op::Weight T;
  static constexpr int ITEM = greater(sizeof(typename T::Bits), 2), STRIP = Tiling<Op>::STRIP, LANES = STRIP / 4;
  static constexpr int N = Op::CHUNK / CHUNK_STEP;  // loads of four columns that a thread makes for a row
  static constexpr bool SPLIT = ITEM == 2;  // for the tensor cores, into PARTS 16-bit numbers that sum to the fp32
  static constexpr bool BY_EXPERT = T::ORDERED && Op::CHOSEN > 0;  // each expert has an activation order of its own

  Consumer& c;
  int chunk;
  typename Op::Input input[BATCH * N];
  u32 places[T::ORDERED ? N : 1][4];  // of its columns among the codes', in activation order
  ExpertNumber<Op> experts[BY_EXPERT ? BATCH * N : 1];
  int chosen[BATCH];  // if the rows share experts' columns: for which of its own each row is staged

  DEVICE Stager(Consumer& c) : c(c) {}

  DEVICE int own(int n) const { return n * CHUNK_STEP + (c.lane / LANES * WARPS + c.warp) * STRIP + c.lane % LANES * 4; }

  // Rows are padded, so that no two meet in a bank.
  static DEVICE u8* staged(const Consumer& c, int part, int row, int column) {
    return c.shared.staging + (part * BATCH + row) * (ITEM * Op::CHUNK + 16) + ITEM * column;
  }
  // Each expert's columns may end in PADDING, which the input lacks.
  DEVICE bool inside(int n) const {
    const int place = chunk + own(n);
    if constexpr (Op::PADDING > 0) return place < Op::COLUMNS && (u32)place % Op::CHOSEN_COLUMNS < Op::CHOSEN_COLUMNS - Op::PADDING;
    return Op::COLUMNS % Op::CHUNK == 0 || place < Op::COLUMNS;
  }
  DEVICE int column(int n) const {
    const int place = chunk + own(n);
    if constexpr (Op::PADDING > 0) return inside(n) ? place - (u32)place / Op::CHOSEN_COLUMNS * Op::PADDING : 0;
    return (Op::BLOCK_ROWS && !Op::CHOSEN ? c.block * Op::COLUMNS : 0) + (inside(n) ? place : Op::COLUMNS - 4);
  }

  DEVICE int element(int row, int n) const { return column(n) + (Op::SHARED_COLUMNS ? chosen[row] * (Op::COLUMNS - Op::PADDING) : 0); }

  // `ready` runs between the loads that need no wait and those that do.
  template <class Ready> DEVICE void fetch(int first_column, Ready ready) {
    chunk = first_column;
    const auto place = [&](int k) { return At{k / N, element(k / N, k % N)}; };
#pragma unroll
    for (int k = 0; k < BATCH * N; k++) input[k].prefetch(c, place(k));
    if constexpr (T::ORDERED && !BY_EXPERT) {
#pragma unroll
      for (int n = 0; n < N; n++) load_constant4(places[n], c.address<float32>(Op::first_extra(c)) + column(n));
    }
    ready();
    gather(c, input, place);
    if constexpr (BY_EXPERT) gather(c, experts, [&](int k) { return At{k / N, Op::BLOCK_ROWS ? c.block : beside(k % N)}; });
  }

  // Of experts that lie side by side, the one that multiplies these columns.
  DEVICE int beside(int n) const { return (u32)column(n) / (Op::CHOSEN_COLUMNS - Op::PADDING); }

  // An expert's order is two rows of its width, and the first has the places within that expert.
  DEVICE void find_places(int n, int expert) {
    constexpr int WIDTH = Op::CHOSEN_COLUMNS - Op::PADDING;
    load_constant4(places[n], c.address<float32>(Op::first_extra(c)) + 2 * WIDTH * expert + (u32)column(n) % WIDTH);
#pragma unroll
    for (int j = 0; j < 4; j++) places[n][j] += beside(n) * Op::CHOSEN_COLUMNS;
  }

  // Adds the warp's share of a total. The early totals before it must be complete.
  DEVICE void add_total(int total) {
#pragma unroll
    for (int row = 0; row < BATCH; row++) {
      const Totals<Op::EARLY_TOTALS> known(c, row, total);
      float sum = 0;
#pragma unroll
      for (int n = 0; n < N; n++) {
#pragma unroll
        for (int j = 0; j < 4; j++) sum += inside(n) ? input[row * N + n].term(total, column(n), j, known.of) : 0;
      }
      sum = lane_sum(sum);
      float& share = c.shared.totals[total][row][c.warp];
      if (c.lane == 0) share = chunk ? share + sum : sum;
    }
  }

  // In activation order the values are first sorted, as fp32, in the memory that their parts then take.
  DEVICE float* sorted(int row) const { return (float*)c.shared.staging + row * Op::CHUNK; }
  DEVICE void sort_into(int wanted_chunk) {
#pragma unroll
    for (int k = 0; k < BATCH * N; k++) {
      const Totals<Op::EARLY_TOTALS> known(c, k / N);
      if constexpr (BY_EXPERT) find_places(k % N, experts[k].value());
#pragma unroll
      for (int j = 0, n = k % N; j < 4; j++) {
        const u32 place = places[n][j] - wanted_chunk;
        if (inside(n) && place < Op::CHUNK) sorted(k / N)[place] = input[k].value(column(n), j, known.of, nullptr);
      }
    }
  }

  // `scales` get the factors that this lane's dot products need.
  DEVICE void store(float (&scales)[2]) {
    Quad in_order[T::ORDERED ? BATCH * N : 1];
    if constexpr (T::ORDERED) {
      sort_into(chunk), c.sync();
#pragma unroll
      for (int k = 0; k < BATCH * N; k++) in_order[k] = *(const Quad*)(sorted(k / N) + own(k % N));
      c.sync();
    }
    sync_warp();  // the warp has finished with the last chunk
#pragma unroll
    for (int row = 0; row < BATCH; row++) {
      const Totals<Op::EARLY_TOTALS> known(c, row);
      float x[N][4], largest = 0;
#pragma unroll
      for (int n = 0; n < N; n++) {
#pragma unroll
        for (int j = 0; j < 4; j++) {
          if constexpr (T::ORDERED) x[n][j] = inside(n) ? from_bits(in_order[row * N + n].word[j]) : 0;
          else x[n][j] = inside(n) ? input[row * N + n].value(element(row, n), j, known.of, nullptr) : 0;
          largest = fmaxf(largest, fabsf(x[n][j]));
        }
      }
      // An activation may lie outside fp16's range, so a power of two brings the warp's largest to 2^14.
      int shift = 0;
      if constexpr (T::NARROW_RANGE) {
        shift = lesser(127 + 14 - (int)(warp_max(to_bits(largest)) >> 23), 126);
        if (BATCH == 1 || row / 2 == c.lane % 4) scales[row % 2] = from_bits((127 - shift) << 23);
      }
#pragma unroll
      for (int n = 0; n < N; n++) {
#pragma unroll
        for (int j = 0; j < 4; j++) x[n][j] *= from_bits((127 + shift) << 23);
        store_four(row, own(n), x[n]);
      }
    }
    sync_warp();
  }

  // Codes are decoded as bytes 0 and 2 of a word, and then 1 and 3.
  static DEVICE constexpr int column_of(int place) { return Tiling<Op>::CODED ? place / 2 + place % 2 * 2 : place; }
  // Where in its strip a quarter of a piece of codes has its input. One load takes two pieces', and no two rows meet in a bank.
  static DEVICE int place_of(int piece, int quarter) { return piece / 4 * 64 + quarter * 16 + piece % 4 * 4; }

  DEVICE void store_four(int row, int at, float (&x)[4]) {
    if constexpr (SPLIT) {
#pragma unroll
      for (int part = 0; part < PARTS; part++) {
        const Pair pair = {{T::pack(x[column_of(0)], x[column_of(1)]), T::pack(x[column_of(2)], x[column_of(3)])}};
        *(Pair*)staged(c, part, row, Tiling<Op>::CODED ? at - 4 * c.lane + place_of(c.lane / 4, c.lane % 4) : at) = pair;
#pragma unroll
        for (int j = 0; j < 4; j++) x[column_of(j)] -= T::at(pair.word, j);
      }
    } else *(Quad*)staged(c, 0, row, at) = {{to_bits(x[0]), to_bits(x[1]), to_bits(x[2]), to_bits(x[3])}};
  }
};

// The early totals are those that the input, or another total, needs. Only the epilogue reads the late ones.

// `staged` runs before the late totals, so that its latency hides theirs.
template <class Op, class Ready, class Staged> DEVICE void stage_whole(Consumer& c, float (&scales)[2], Ready ready, Staged staged) {
  Stager<Op> stager(c);
  stager.fetch(0, ready);
  c.mark(FED);
#pragma unroll
  for (int total = 0; total < Op::EARLY_TOTALS; total++) stager.add_total(total), c.sync();
  stager.store(scales);
  staged();
#pragma unroll
  for (int total = Op::EARLY_TOTALS; total < Op::TOTALS; total++) stager.add_total(total);
}

// An input of several chunks is read once more for each early total.
template <class Op, class Ready> DEVICE void sum_early_totals(Consumer& c, Ready ready) {
#pragma unroll
  for (int total = 0; total < Op::EARLY_TOTALS; total++) {
#pragma unroll 1
    for (int chunk = 0; chunk < Op::COLUMNS; chunk += Op::CHUNK) {
      Stager<Op> stager(c);
      stager.fetch(chunk, [&] { if (total == 0 && chunk == 0) ready(); }), stager.add_total(total);
    }
    c.sync();
  }
}

template <class Op, class Ready> DEVICE void stage_chunk(Consumer& c, int chunk, bool sums, float (&scales)[2], Ready ready) {
  Stager<Op> stager(c);
  if constexpr (Op::Weight::ORDERED) {
    ready(), c.sync();  // every warp has finished with the last chunk, and any chunk of the input may have columns for this one
#pragma unroll 1
    for (int k = 1; k <= Tiling<Op>::CHUNKS; k++) {
      stager.fetch((chunk / Op::CHUNK + k) % Tiling<Op>::CHUNKS * Op::CHUNK, [] {});
      if (k < Tiling<Op>::CHUNKS) stager.sort_into(chunk);
    }
  } else stager.fetch(chunk, ready);
#pragma unroll
  for (int total = Op::EARLY_TOTALS; total < Op::TOTALS; total++)
    if (sums) stager.add_total(total);
  stager.store(scales);
}
