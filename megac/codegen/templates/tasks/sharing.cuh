// Products with experts, for rows that read each expert once between them.
//
// The consumers list the step's experts in ascending order, for themselves and for the producer. So all agree on the work
// even after a wait that gave up, and a row adds up its experts in an order that does not depend on the other rows.

template <class Op> DEVICE void list_experts(Consumer& c) {
  if (warp_all(c.has_list<Op>())) return;
  u64* chosen = (u64*)c.shared.staging;  // a byte for each expert
  const int pair = lesser(c.thread, BATCH * Op::CHOSEN - 1), row = pair / Op::CHOSEN, place = pair % Op::CHOSEN;
  const auto below = [&](int expert) {
    int count = count_ones(chosen[expert / 8] & ((1ull << expert % 8 * 8) - 1));
#pragma unroll 4
    for (int k = 0; k < expert / 8; k++) count += count_ones(chosen[k]);
    return count;
  };
  if (c.thread <= Op::EXPERTS / 8) chosen[c.thread] = 0;
  ExpertNumber<Op> number[1];
  gather(c, number, [&](int) { return At{row, place}; });
  const int expert = number[0].value();
  const bool live = c.row(row).count;
  c.sync();
  if (live) ((u8*)chosen)[expert] = 1;
  c.sync();
  const int listed = live ? below(expert) : place;  // a dead row's words must be written too
  c.shared.listed_at[row * CHOSEN + place] = listed;
  if (live) c.shared.routes[listed] = expert;
  if (c.thread == CONSUMERS - 1) c.shared.routes[BATCH * CHOSEN] = below(Op::EXPERTS);
  c.sync();
  if (c.thread == 0) store_flag(&c.shared.listed[SHARING], Op::route(At{0, 0})), store_flag(c.shared.listed, Op::route_tag(c));
}

template <class Op> struct Waited : Op {
  static DEVICE void peek(Consumer&) {}
  static DEVICE void wait(Consumer&) {}
};

// The listed experts' rows are one matrix, which all the step's rows multiply. Each keeps the results of its own experts.
template <class Op> DEVICE void shared_rows(Consumer& c, int start, int stop) {
  Op::wait(c), list_experts<Op>(c);
  product<Waited<Op>>(c, listed_row<Op>(start, c.listed_experts()), listed_row<Op>(stop, c.listed_experts()));
}

// Each batch row stages its input for its next expert. That serves until an expert comes up for a row that has used its own.
template <class Op> DEVICE void multiply_listed(Consumer& c, int chunk, int rows) {
  const int count = c.listed_experts();
  float scales[2] = {1, 1};
  u32 unused = 0;  // the batch rows whose staged input is still to be multiplied
#pragma unroll 1
  for (int listed = 0; listed < count; listed++) {
    c.find_self();
    const int place = lesser(c.lane, Op::CHOSEN - 1);
    const auto own = [&](int row) { return c.shared.listed_at[row * CHOSEN + place]; };
    u32 choosers = 0;
#pragma unroll
    for (int row = 0; row < BATCH; row++) choosers |= !warp_all(own(row) != listed) << row;
    if (choosers & ~unused) {
      Stager<Op> stager(c);
#pragma unroll
      for (int row = 0; row < BATCH; row++) stager.chosen[row] = warp_min(own(row) >= listed ? own(row) * 32 + place : 1 << 13) % 32;
      stager.fetch(chunk, [] {}), stager.store(scales), unused = ~0u;
      if (!chunk && !listed) c.mark(FED), c.set_urgent(true);
    }
#pragma unroll 1
    for (int tile = 0; tile < Tiling<Op>::tiles(rows); tile++) multiply_tile<Op>(c, chunk, scales, rows, tile, choosers);
    unused &= ~choosers;
  }
}

// The listed experts take turns, and each adds to the dot products of the batch rows that chose it.
template <class Op> DEVICE void shared_columns(Consumer& c, int start, int stop) {
  Finisher<Op> finisher(c, stop);
  Op::wait(c), list_experts<Op>(c);
#pragma unroll 1
  for (int round = start; round < stop; round += Tiling<Op>::ROUND_ROWS) {
    finisher.prefetch(round), finisher.fetch(round);
    for (int k = c.lane; k < BATCH * ROUND_DOTS; k += 32) c.shared.dots[c.warp][k / ROUND_DOTS][k % ROUND_DOTS] = 0;
#pragma unroll 1
    for (int chunk = 0; chunk < Op::COLUMNS; chunk += Op::CHUNK) multiply_listed<Op>(c, chunk, stop - round);
    finisher.settle(round), c.sync();
    if (Op::EARLY && round + Tiling<Op>::ROUND_ROWS >= stop) Op::signal(c);
    finisher.finish(round), c.sync();
  }
  if (!Op::EARLY) Op::signal(c);
}

template <class Op> DEVICE void shared_rows(Producer& p, int start, int stop) { product<Op>(p, start, stop); }
template <class Op> DEVICE void shared_columns(Producer& p, int start, int stop) { product<Op>(p, start, stop); }
