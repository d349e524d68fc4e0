// Rows of one or two matrices times a vector.
//
// Warp w owns every WARPS-th strip of columns. It stages just those columns of the input, so staging
// needs no barrier, and it leaves its share of each dot product in shared memory for the epilogue.

template <class Op> constexpr int PART_BYTES = 2 * Op::CHUNK + 16;  // padded, so that parts meet in no bank

// Stores four inputs. For the tensor cores an fp32 becomes PARTS 16-bit numbers that sum to it.
template <class Op> DEVICE void stage_four(Consumer& c, int column, float (&x)[4]) {
  typedef typename Op::Weight T;
  if constexpr (sizeof(typename T::Bits) == 4) {
    *(Quad*)(c.shared.staging + 4 * column) = {{to_bits(x[0]), to_bits(x[1]), to_bits(x[2]), to_bits(x[3])}};
  } else {
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      const Pair pair = {{T::pack(x[0], x[1]), T::pack(x[2], x[3])}};
      *(Pair*)(c.shared.staging + part * PART_BYTES<Op> + 2 * column) = pair;
#pragma unroll
      for (int j = 0; j < 4; j++) x[j] -= T::at(pair.word, j);
    }
  }
}

// Stages one chunk of the input, and returns the factor by which this warp's dot products must be scaled.
// `ready` runs between the loads that need no wait and those that do.
template <class Op, class Ready> DEVICE float stage(Consumer& c, int chunk, Ready ready) {
  constexpr int STRIP = Tiling<Op>::STRIP, LANES = STRIP / 4, N = Op::CHUNK / CHUNK_STEP;
  const int own = (c.lane / LANES * WARPS + c.warp) * STRIP + c.lane % LANES * 4;
  const auto inside = [&](int n) { return Op::COLUMNS % Op::CHUNK == 0 || chunk + n * CHUNK_STEP + own < Op::COLUMNS; };
  const auto place = [&](int n) { return inside(n) ? chunk + n * CHUNK_STEP + own : Op::COLUMNS - 4; };

  typename Op::Input input[N];
#pragma unroll
  for (int n = 0; n < N; n++) input[n].prefetch(c, place(n));
  ready();
  gather(c, input, place);

  // The early totals are those that the input, or another total, needs. The epilogue reads the rest.
  float totals[Op::TOTALS + 1];
#pragma unroll
  for (int k = 0; k < Op::TOTALS; k++) {
    float sum = 0;
#pragma unroll
    for (int n = 0; n < N; n++) {
#pragma unroll
      for (int j = 0; j < 4; j++) sum += inside(n) ? input[n].term(k, place(n), j, totals) : 0;
    }
    sum = lane_sum(sum);
    if (c.lane == 0) c.shared.totals[k][c.warp] = sum;
    if (k < Op::EARLY_TOTALS) c.sync(), totals[k] = total_of(c, k);
  }

  float x[N][4], largest = 0;
#pragma unroll
  for (int n = 0; n < N; n++) {
#pragma unroll
    for (int j = 0; j < 4; j++) {
      x[n][j] = inside(n) ? input[n].value(place(n), j, totals, nullptr) : 0;
      largest = fmaxf(largest, fabsf(x[n][j]));
    }
  }
  // An activation may lie outside fp16's range, so a power of two brings the warp's largest to 2^14.
  int shift = 0;
  if constexpr (Op::Weight::NARROW_RANGE) shift = lesser(127 + 14 - (int)(warp_max(to_bits(largest)) >> 23), 126);
  sync_warp();  // the warp has finished with the last chunk
#pragma unroll
  for (int n = 0; n < N; n++) {
#pragma unroll
    for (int j = 0; j < 4; j++) x[n][j] *= from_bits((127 + shift) << 23);
    stage_four<Op>(c, n * CHUNK_STEP + own, x[n]);
  }
  sync_warp();
  return from_bits((127 - shift) << 23);
}

// Adds this warp's strip of the current slot to its sums. Lane (row, quarter) takes 32 bytes of that
// row in both units. The order of columns within a strip is free, since both factors follow the same one.
template <class Op> DEVICE void multiply_strip(const Consumer& c, int column, float (&sums)[2][4]) {
  typedef typename Op::Weight T;
  constexpr int ITEM = sizeof(typename T::Bits);
  const int row = c.lane / 4, quarter = c.lane % 4;
  const Quad* weights = (const Quad*)(c.shared.ring[c.cursor.slot] + (c.warp * UNIT_ROWS + row) * STRIP_BYTES);
  const Quad* input = (const Quad*)(c.shared.staging + (ITEM == 2 ? row % PARTS * PART_BYTES<Op> : 0) + column * ITEM);
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int piece = 2 * quarter + half;
    const Quad a = weights[piece ^ row], b = weights[UNIT_BYTES / 16 + (piece ^ row)], x = input[piece];
    if constexpr (ITEM == 2) {
      T::mma(sums[half], a.word[0], b.word[0], a.word[1], b.word[1], x.word[0], x.word[1]);
      T::mma(sums[half], a.word[2], b.word[2], a.word[3], b.word[3], x.word[2], x.word[3]);
    } else {
#pragma unroll
      for (int j = 0; j < 4; j++) {
        sums[half][0] += from_bits(a.word[j]) * from_bits(x.word[j]);
        sums[half][2] += from_bits(b.word[j]) * from_bits(x.word[j]);
      }
    }
  }
}

// Takes one tile's slots of one chunk from the ring, and adds the warp's share to `dots`.
template <class Op> DEVICE void multiply_tile(Consumer& c, int chunk, float scale, float* dots) {
  typedef Tiling<Op> Cut;
  float sums[2][4] = {};
  const int columns = lesser(Op::CHUNK, Op::COLUMNS - chunk);
#pragma unroll 1
  for (int column = 0; column < columns; column += Cut::SLOT_COLUMNS) {
    c.until(COPY, 0, [&] { return barrier_passed(&c.shared.full[c.cursor.slot], c.cursor.lap); });
    const int own = column + c.warp * Cut::STRIP;
    if (Op::COLUMNS % Cut::SLOT_COLUMNS == 0 || own < columns) multiply_strip<Op>(c, own, sums);
    sync_warp();
    if (c.lane == 0) barrier_arrive(&c.shared.empty[c.cursor.slot]);
    c.cursor.advance();
  }
#pragma unroll
  for (int unit = 0; unit < 2; unit++) {
    // On the tensor cores, quarter q holds the products with parts 2q and 2q + 1.
    const float even = sums[0][2 * unit] + sums[1][2 * unit], odd = sums[0][2 * unit + 1] + sums[1][2 * unit + 1];
    float dot;
    if constexpr (sizeof(typename Op::Weight::Bits) == 4) dot = lane_sum<1, 4>(even);
    else dot = even + (PARTS == 3 ? odd + shuffle_xor(even, 1) : odd);
    float& share = dots[unit * UNIT_ROWS + c.lane / 4];
    if (c.lane % 4 == 0) share = chunk ? share + dot * scale : dot * scale;
  }
}

template <class Op> DEVICE float epilogue(const Consumer& c, const typename Op::Result& result, int row) {
  const int first = Op::MATRICES == 2 ? c.thread / UNIT_ROWS * 2 * UNIT_ROWS + c.thread % UNIT_ROWS : c.thread;
  float dots[Op::MATRICES] = {}, totals[Op::TOTALS + 1];
#pragma unroll
  for (int m = 0; m < Op::MATRICES; m++) {
#pragma unroll
    for (int w = 0; w < WARPS; w++) dots[m] += c.shared.dots[w][first + m * UNIT_ROWS];
  }
#pragma unroll
  for (int k = 0; k < Op::TOTALS; k++) totals[k] = total_of(c, k);
  return result.value(row, 0, totals, dots);
}

template <class Op> DEVICE void product(Consumer& c, int start, int stop) {
  typedef Tiling<Op> Cut;
  // A thread finishes one row a round. The row's operands load while the round multiplies.
  typename Op::Result result;
  const auto has_row = [&](int round) { return c.thread < lesser(stop - round, Cut::ROUND_ROWS); };
  const auto wait_and_fetch = [&] {
    Op::wait(c);
    if (has_row(start)) result.fetch(c, start + c.thread);
  };
  if (has_row(start)) result.prefetch(c, start + c.thread);

  Pick pick;
  float scale = 1;
  if (Op::PICKS && start == stop) Op::wait(c);
  else if (Cut::CHUNKS == 1) scale = stage<Op>(c, 0, wait_and_fetch);
#pragma unroll 1
  for (int round = start; round < stop; round += Cut::ROUND_ROWS) {
    const int rows = lesser(stop - round, Cut::ROUND_ROWS), row = round + c.thread;
#pragma unroll 1
    for (int chunk = 0; chunk < Op::COLUMNS; chunk += Op::CHUNK) {
      if (Cut::CHUNKS > 1) scale = stage<Op>(c, chunk, [&] { if (round == start && chunk == 0) wait_and_fetch(); });
#pragma unroll 1
      for (int tile = 0; tile * Cut::TILE_ROWS < rows; tile++)
        multiply_tile<Op>(c, chunk, scale, c.shared.dots[c.warp] + tile * 2 * UNIT_ROWS);
    }
    if (has_row(round)) c.until(TAGS, 0, [&] { return refresh(c, result, row); });
    c.sync();
    if (has_row(round)) {
      const float y = epilogue<Op>(c, result, row);
      if constexpr (Op::PICKS) {
        pick.offer_logit(y, row);
        if (c.launch.logits) c.launch.logits[(u64)c.step * Op::ROWS + row] = y;
      } else c.publish(Op::OUTPUT + row, y, Op::tag(c));
    }
    if (has_row(round + Cut::ROUND_ROWS)) result.prefetch(c, row + Cut::ROUND_ROWS), result.fetch(c, row + Cut::ROUND_ROWS);
    c.sync();
  }
  if constexpr (Op::PICKS) publish_pick(c, pick, Op::OUTPUT);
  Op::signal(c);
}
