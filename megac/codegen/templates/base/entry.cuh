// The kernel: one block an SM, for all the tokens of a call.

KERNEL(THREADS) megac_decode(GRID_CONSTANT Launch launch) {
  Shared& shared = *(Shared*)held_shared_memory();
  const int thread = thread_index();
  for (int k = thread; k < PHASES; k += THREADS) shared.tasks[k] = TASKS[block_index()][k];
  for (int k = thread; k < ADDRESSES; k += THREADS) shared.addresses[k] = launch.addresses[k];
  if constexpr (BULK_COPIES) {
    for (int k = thread; k < MAPS; k += THREADS) acquire_map(launch.maps + k);
    for (int k = thread; k < BATCH * CACHES; k += THREADS)
      if (launch.sequences[k % BATCH].capacity) acquire_map(launch.sequences[k % BATCH].maps + k / BATCH);
  }
  if (thread < SLOTS) barrier_init(&shared.full[thread], COPIERS), barrier_init(&shared.empty[thread], WARPS);
  if (thread < BATCH) shared.rows[thread] = launch.rows[thread], shared.ended[thread] = !launch.sequences[thread].capacity;
  if (thread < BATCH && launch.fed) {
    const u64 token = load_relaxed(launch.fed + launch.rows[thread].sequence);
    shared.rows[thread].token = token < VOCABULARY ? token : 0;
  }
  if (thread == 0) shared.steps_done = 0, shared.cancelled = 0, shared.watch.start();
  if (thread == 0 && BATCH > 1) shared.steps_issued = 0, shared.listed[0] = 0;
  sync_block();

  const int warp = warp_index();
  if (warp < WARPS) {
    Consumer c(shared, launch);
    for (; c.step < launch.steps && !c.stopped; c.step++) {
      shared.watch.steps[THE_CONSUMERS] = c.step;
      run_step(c);
      if (thread == CONSUMERS - 1) store_flag(&shared.steps_done, c.step + 1);
    }
    if (thread == CONSUMERS - 1) store_flag(&shared.steps_done, FINISHED), shared.watch.ended[THE_CONSUMERS] = true;
  } else if (warp > WARPS) {
    if (thread % 32 == 0) shared.watch.keep(launch.halt);
  } else if (is_copier()) {
    Producer p(shared, launch);
    for (; p.step < launch.steps && !p.ended && !p.finished(); p.step++) {
      // One producer asks the host once a step. Its ring is still full of the last step's head, which hides the trip.
      if (p.step && block_index() == 0 && load_from_host(launch.cancel)) shared.cancelled = 1;
      shared.watch.steps[THE_PRODUCER] = p.step;
      run_step(p);
      p.release_rows(p.step + 1);
    }
    p.release_rows(FINISHED);
    p.drain();
    shared.watch.ended[THE_PRODUCER] = true;
  }
}
