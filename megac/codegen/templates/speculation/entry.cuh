// The speculating kernel: one block an SM, for all the rounds of a launch.
//
// Which program comes next depends on the last step's picks. So here the producer does not run ahead of the step.

KERNEL(THREADS) megac_decode(GRID_CONSTANT Speculation speculation) {
  u8* memory = held_shared_memory();
  Control& control = *(Control*)(memory + CONTROL_OFFSET);
  for (int k = thread_index(); k < sizeof(Control) / 4; k += THREADS) ((u32*)&control)[k] = 0;
  if constexpr (BULK_COPIES) acquire_all_maps(speculation);
  sync_block();
  if (thread_index() == 0) control.watch.start();
  sync_block();

  const int warp = warp_index();
  if (warp < WARPS) {
    if (warp == 0) Rounds{speculation, control, thread_index()}.start();
    Consumer::sync();
    while (!warp_all(control.stopped)) {
      // The compiler cannot see that this adds 0, so it keeps nothing of one program in registers through the others.
      const int thread = thread_index() + (control.clock >> 31), lane = thread % 32;
      if constexpr (METHOD == LOOKUP) {
        const int place = look_up(speculation, control, thread);
        if (warp == 0) Rounds{speculation, control, lane}.copy_drafts(place);
      }
      if (warp == 0) Rounds{speculation, control, lane}.plan_step();
      Consumer::sync();
      consume(warp_max(control.program), speculation, memory, control, thread);
      if (warp == 0 && !warp_all(control.stopped)) Rounds{speculation, control, thread_index()}.end_step();
      Consumer::sync();
    }
    if (thread_index() == 0) store_flag(&control.begun, FINISHED), control.watch.ended[THE_CONSUMERS] = control.watch.ended[THE_PRODUCER] = true;
  } else if (warp > WARPS) {
    if (thread_index() % 32 == 0) control.watch.keep(speculation.programs[PLAIN].halt);
  } else if (is_copier()) {
    // The consumers' waits are all bounded, so this one is too.
    for (u32 clock = 0;; store_flag(&control.drained, ++clock)) {
      while (!all_copiers(load_flag(&control.begun) > clock)) pause();
      if (all_copiers(load_flag(&control.begun) == FINISHED)) break;
      produce(BULK_COPIES ? control.program : warp_max(control.program), speculation, memory, control, 0);
      if constexpr (!BULK_COPIES) sync_warp();
    }
  }
}
