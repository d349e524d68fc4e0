// One step of this program, within a speculating kernel. It finds the shared memory idle, and leaves it so.

DEVICE void acquire_maps(const Launch& launch) {
  for (int k = thread_index(); k < MAPS; k += THREADS) acquire_map(launch.maps + k);
  for (int k = thread_index(); k < CACHES; k += THREADS) acquire_map(launch.sequences[0].maps + k);
}

DEVICE void consume_step(const Launch& launch, u8* memory, Control& control, int thread) {
  Shared& shared = *(Shared*)memory;
  for (int k = thread; k < PHASES; k += CONSUMERS) shared.tasks[k] = TASKS[block_index()][k];
  for (int k = thread; k < ADDRESSES; k += CONSUMERS) shared.addresses[k] = launch.addresses[k];
  if (thread < SLOTS) barrier_init(&shared.full[thread], COPIERS), barrier_init(&shared.empty[thread], WARPS);
  if (thread < BATCH) shared.rows[thread] = control.rows[thread];
  if (thread < PARTIES) control.watch.steps[thread] = 4 * control.clock + PROGRAM;
  if (thread == 0) shared.steps_done = 0, shared.listed[0] = 0;
  if constexpr (BULK_COPIES) fence_shared_copies();  // the last program's staging may be this one's ring
  Consumer::sync();
  if (thread == 0) store_flag(&control.begun, control.clock + 1);

  Consumer c(shared, launch);
  c.step = control.steps[PROGRAM];
  run_step(c);

  // The producer's waits are all bounded once it is told this, so the wait for it is too.
  if (c.thread == 0) store_flag(&shared.steps_done, FINISHED);
  while (!warp_all(load_flag(&control.drained) > (u32)control.clock)) pause();
  c.sync();
  if (c.thread < SLOTS) barrier_discard(&shared.full[c.thread]), barrier_discard(&shared.empty[c.thread]);
}

// The consumers have ended every earlier step, so the producer waits for none. It fences as it would after that wait.
DEVICE void produce_step(const Launch& launch, u8* memory, Control& control, int) {
  Producer p(*(Shared*)memory, launch);
  p.step = p.steps_seen = control.steps[PROGRAM];
  if constexpr (BULK_COPIES) fence_copies();
  run_step(p);
  if (PROGRAM <= VERIFY && block_index() == 0 && load_from_host(launch.cancel)) {
    if constexpr (RANKS > 1) control.cancelled = true;
    else raise_to(launch.halt, ~0ull);
  }
  p.drain();
}
