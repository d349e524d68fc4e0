// The greedy choice. As in torch.argmax, NaN beats every number and the lowest id wins a tie.

struct Pick {
  u32 rank = 0, id = ~0u;  // any logit outranks 0

  DEVICE void offer(u32 other_rank, u32 other_id) {
    if (other_rank > rank || (other_rank == rank && other_id < id)) rank = other_rank, id = other_id;
  }
  DEVICE void offer_logit(float logit, u32 row) {
    const u32 bits = logit == 0 ? 0 : to_bits(logit);
    offer(logit != logit ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31, row);
  }
  DEVICE void settle_in_warp() {
    const u32 top = warp_max(rank);
    id = warp_min(rank == top ? id : ~0u);
    rank = top;
  }
};

// Writes the block's best pick.
DEVICE void publish_pick(Consumer& c, Pick pick, int offset) {
  pick.settle_in_warp();
  if (c.lane == 0) c.shared.best[0][c.warp] = pick.rank, c.shared.best[1][c.warp] = pick.id;
  c.sync();
  if (c.thread == 0) {
#pragma unroll
    for (int w = 1; w < WARPS; w++) pick.offer(c.shared.best[0][w], c.shared.best[1][w]);
    store_relaxed(c.launch.arena + offset + 2 * block_index(), pick.rank);
    store_relaxed(c.launch.arena + offset + 2 * block_index() + 1, pick.id);
  }
  c.sync();
}

// Every warp of every SM makes the same choice, so the token and the stop need no further hand-over.
template <class Op> DEVICE void choose(Consumer& c, int, int) {
  const Launch& launch = c.launch;
  const int next = c.step + 1;
  const bool prompted = next < launch.prompt_length;
  const u32 given = prompted ? load_constant(launch.tokens + next) : 0;
  const u32 stop = c.thread < launch.stop_count ? load_constant(launch.stops + c.thread) : ~0u;
  const bool halted = c.thread == 0 && load_relaxed(launch.halt) != RUNNING;
  Op::wait(c);

  u64 picks[divide_up(SMS, 32)];
#pragma unroll
  for (int n = 0; n < divide_up(SMS, 32); n++)
    picks[n] = load_relaxed((const u64*)(launch.arena + Op::PICKS) + lesser(32 * n + c.lane, SMS - 1));
  Pick pick;
  for (const u64 other : picks) pick.offer((u32)other, other >> 32);
  pick.settle_in_warp();
  // After an SM has given up, the picks may be garbage.
  c.token = prompted ? given : pick.id < VOCABULARY ? pick.id : 0;

  bool ends = !prompted && c.token == stop;
  for (int k = CONSUMERS + c.thread; k < launch.stop_count; k += CONSUMERS)
    ends |= !prompted && c.token == load_constant(launch.stops + k);
  c.stopped = sync_threads_any<CONSUMERS>(ends || halted || c.gave_up || c.ring_failed);
  if (block_index() == 0 && c.thread == 0) {
    if (!prompted) launch.tokens[next] = c.token;
    *launch.length = next + 1;
  }
  Op::signal(c);
}
