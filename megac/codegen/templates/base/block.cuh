// What the threads of a block share, and how they wait.

constexpr int CONSUMERS = 32 * WARPS;
constexpr int TEAM = CONSUMERS / BATCH;  // threads for each row of the step, where the rows part ways
constexpr int UNIT_BYTES = SLOT_BYTES / 2;  // laid out as [strip][row][16-byte piece ^ row]
constexpr u32 FINISHED = ~0u;

struct At { int row, i; };  // a row of the step, and an element

struct alignas(16) Task {
  u8 kind, sibling;  // Kind 0 is no task. Where several ops share their code, the sibling says which one it runs.
  u8 in_flight, ahead;  // the most slots in flight: while they are urgent, and before
  int start, stop, zero;
};

struct Shared {
  u8 ring[SLOTS][SLOT_BYTES];
  alignas(16) u8 staging[STAGING_BYTES + SLOTS * SCALE_BYTES];  // then each slot's scales, as [unit][strip][group][row]
  Task tasks[PHASES];
  u64 full[SLOTS], empty[SLOTS], addresses[ADDRESSES];
  alignas(16) float totals[TOTALS][BATCH][WARPS];
  float dots[WARPS][BATCH][ROUND_DOTS + 4 * (BATCH > 1)];  // padded, so that no two rows meet in a bank
  Watch watch;
  Row rows[BATCH];  // of the consumers' step
  u32 ended[BATCH];  // for each sequence
  u32 steps_done, steps_issued;  // by the consumers and by the producer; FINISHED once they take no more
  volatile u32 cancelled;  // as the first SM's producer has heard from the host
  volatile int urgent_turn;  // of the product whose weights hold the consumers up. It steers only how much is in flight.
  // Each row's experts, which are the producer's own. If the rows share them, the consumers make a list and end it with its length.
  u32 listed[1 + SHARING];  // the route that the list is of: the count of writes to its buffer, and that buffer
  u16 routes[greater(BATCH * CHOSEN + SHARING, 1)];
  u8 listed_at[greater(SHARING * BATCH * CHOSEN, 1)];  // where in the list each row's experts are

  DEVICE u32* best(int word) { return (u32*)dots + word * WARPS; }  // each warp's pick, while no product runs
  DEVICE u32* scales(int slot, int unit) { return (u32*)(staging + STAGING_BYTES + slot * SCALE_BYTES + unit * SCALE_BYTES / 2); }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the schedule counted too little shared memory");

struct Cursor {
  int slot = 0;
  u32 lap = 0;
  DEVICE void advance() {
    if (++slot == SLOTS) slot = 0, lap ^= 1;
  }
  DEVICE Cursor behind(int slots) const { return slot >= slots ? Cursor{slot - slots, lap} : Cursor{slot - slots + SLOTS, lap ^ 1}; }
  DEVICE Cursor ahead(int slots) const { return slot + slots < SLOTS ? Cursor{slot + slots, lap} : Cursor{slot + slots - SLOTS, lap ^ 1}; }
};

// Where a thread is in the program.
struct Role {
  Shared& shared;
  const Launch& launch;
  int step = 0, layer = 0, turn = 0;  // the turn is the phase's place in the unrolled step
  int sibling = 0;
  Cursor cursor;
  u32 idle = 0;  // for the timeline

  DEVICE Role(Shared& shared, const Launch& launch) : shared(shared), launch(launch) {}

  DEVICE Task begin(int phase, int phase_turn) {
    const Task task = shared.tasks[phase];
    turn = phase_turn, sibling = task.sibling;
    return task;
  }

  // A kernel of one row knows all but the token without a load.
  DEVICE int lone_position() const { return SPECULATES ? shared.rows[0].position : launch.sequences[0].start + step; }
  DEVICE Row row(int k) const { return BATCH == 1 ? Row{shared.rows[0].token, lone_position(), 0, 0, 1} : shared.rows[k]; }
  DEVICE const Sequence& sequence(int k) const { return launch.sequences[SPECULATES ? 0 : row(k).sequence]; }
  DEVICE int table_row(int k) const { return greater(row(k).position + sequence(k).shift, 0); }
  DEVICE bool ends_run(int k) const { return row(k).first + row(k).count == k + 1; }

  // A sequence that has ended still has a row, which must leave its recurrent state as it is.
  DEVICE bool advances(int k) const { return row(k).count && (BATCH == 1 || SPECULATES || !shared.ended[row(k).sequence]); }

  // Which of the launch's new tokens a row chooses, if it does. When speculating, every live row does.
  DEVICE int choice(int k) const { return SPECULATES ? row(k).position - launch.sequences[0].start : step - launch.given_steps; }
  DEVICE bool chooses(int k) const { return SPECULATES ? row(k).count : step >= launch.given_steps && ends_run(k); }

  template <class Op> DEVICE bool has_list() const {
    return load_flag(shared.listed) == Op::route_tag(*this) && load_flag(&shared.listed[SHARING]) == Op::route(At{0, 0});
  }
  DEVICE int listed_experts() const { return shared.routes[BATCH * CHOSEN]; }

  // This is for a speculating kernel.
  DEVICE Control& control() const { return *(Control*)((u8*)&shared + CONTROL_OFFSET); }

  DEVICE void record(Moment moment, u32 value) const {
    store_relaxed(launch.timeline + (((u64)step * TURNS + turn) * SMS + block_index()) * MOMENTS + moment, value);
  }
  template <class Wait> DEVICE void timed(Wait wait) {
    const u32 start = TIMELINE ? nanoseconds() : 0;
    wait();
    if constexpr (TIMELINE) idle += nanoseconds() - start;
  }

  DEVICE Watch& watch() const { return SPECULATES ? control().watch : shared.watch; }
  DEVICE bool ring_failed() const { return load_flag(&watch().patience) == NONE; }

  // The one loop in which any thread waits for another SM or for a copy. `all` joins the votes of the lanes that
  // wait together.
  template <class All, class Poll> DEVICE void bounded(Party party, Awaited awaited, u32 detail, All all, Poll poll) {
#pragma unroll 1
    for (;; awaited == COPY || awaited == ROUTE ? pause() : void()) {
      const bool given_up = *(volatile u32*)&watch().patience > (awaited == COPY ? ONLY_FOR_COPIES : WHOLE), done = poll();
      if (!done) watch().places[party] = Watch::place(turn, awaited, detail);
      if (all(done | given_up)) return;
    }
  }
};

struct Count {
  int offset, value;

  template <bool ACQUIRE> DEVICE int load(const Launch& launch) const { return ACQUIRE ? load_acquire(launch.arena + offset) : load_relaxed(launch.arena + offset); }
};

// One of the threads that compute.
struct Consumer : Role {
  const int own_warp = warp_index();
  int thread, warp, lane;
  int block = 0;  // of a product that takes its rows in blocks
  int counted = -1;  // what this lane last saw of its counter
  bool stopped = false;

  DEVICE Consumer(Shared& shared, const Launch& launch) : Role(shared, launch) {}

  // The compiler cannot see that `zero` is 0. So it hoists no addresses out of a loop that calls
  // this, where those of all the tasks together would spill.
  DEVICE void find_self(int phase = 0) {
    const int zero = shared.tasks[phase].zero;
    warp = (own_warp + zero) & (WARPS - 1), lane = (thread_index() + zero) & 31, thread = 32 * warp + lane;
  }
  DEVICE Task begin(int phase, int phase_turn) {
    const Task task = (find_self(phase), Role::begin(phase, phase_turn));
    counted = -1, mark(BEGUN);
    return task;
  }
  DEVICE void end() { mark(DONE); }

  // The timeline follows the warp that polls.
  DEVICE void mark(Moment moment) {
    if (TIMELINE && thread == CONSUMERS - 32) record(moment, nanoseconds());
    if (TIMELINE && thread == CONSUMERS - 32 && moment == DONE) record(STARVED, idle), idle = 0;
  }

  DEVICE int own_row() const { return warp / (TEAM / 32); }
  DEVICE int member() const { return thread % TEAM; }

  static DEVICE void sync() { sync_threads<CONSUMERS>(); }
  template <class T> DEVICE typename T::Bits* address(int slot) const { return (typename T::Bits*)shared.addresses[slot]; }

  // A whole warp waits together.
  template <class Poll> DEVICE void until(Awaited awaited, u32 detail, Poll poll) {
    bounded(THE_CONSUMERS, awaited, detail, [](bool vote) { return warp_all(vote); }, poll);
  }

  // The last warp polls, a lane for each counter.
  template <class... Counts> DEVICE Count own_count(Counts... counts) const {
    Count own{};
    int k = 0;
    ((own.offset = lane >= k ? counts.offset : own.offset, own.value = lane >= k++ ? counts.value : own.value), ...);
    return own;
  }
  // The first poll goes out as a task begins. The SM that ends a phase last holds up the next, and it then has no trip to wait for.
  template <bool ACQUIRE, class... Counts> DEVICE void peek(Counts... counts) {
    if (!ACQUIRE && warp == WARPS - 1) counted = own_count(counts...).template load<false>(launch);
  }
  template <bool ACQUIRE, class... Counts> DEVICE void wait(Counts... counts) {
    const Count own = own_count(counts...);
    if (warp == WARPS - 1) {
      until(COUNTER, lesser(lane, sizeof...(counts) - 1), [&] {
        if (ACQUIRE || counted < own.value) counted = own.load<ACQUIRE>(launch);
        return counted >= own.value;
      });
    }
    mark(READY);
    sync();
  }

  DEVICE void set_urgent(bool urgent) {
    if (AHEAD && thread == 0) shared.urgent_turn = urgent ? turn : -1;
  }

  // Every warp takes every slot of the ring, in order.
  DEVICE void await_slot() { await(cursor); }
  DEVICE void free_slot() {
    const int zero = after_loads();
    if (lane == 0) barrier_arrive(&shared.empty[cursor.slot] + zero);
    cursor.advance();
  }
  // The same for up to SLOTS at once, with a lane for each.
  DEVICE void await_slots(int count) { await(cursor.ahead(lesser(lane, count - 1))), sync_warp(); }
  DEVICE void free_slots(int count) {
    const int zero = after_loads();
    if (lane < count) barrier_arrive(&shared.empty[cursor.ahead(lane).slot] + zero);
    cursor = cursor.ahead(count);
  }
  // An arrival can overtake the warp's loads from the slot, and so can the bulk copy that it lets in. Loads from shared
  // memory return in order, so an arrival whose address needs a later load cannot. A proxy fence would do too, but it
  // also waits for the loads from global memory that the multiplying is meant to hide.
  DEVICE int after_loads() const {
    sync_warp();
    return BULK_COPIES ? *(volatile int*)&shared.tasks[0].zero : 0;
  }
  DEVICE void await(Cursor at) {
    timed([&] { until(COPY, 0, [&] { return barrier_passed(&shared.full[at.slot], at.lap); }); });
  }

  // A sync comes before this, so all the task's reads are done and, unless it signals early, all its writes are
  // issued. Every task that touches memory also ends with a sync, which orders an SM's own queue.
  template <bool RELEASE> DEVICE void signal(int offset) {
    if (thread != CONSUMERS - 32) return;
    if constexpr (RELEASE) load_flag(&watch().patience), increment_release(launch.arena + offset);  // If the block has given up, this passes that on.
    else increment_relaxed(launch.arena + offset);
  }

  // The two low bits are rounded away in an untagged buffer too, so both hand-overs give the same bits.
  DEVICE void publish(int word, float x, u32 tag) {
    store_relaxed(launch.arena + word, ((to_bits(x) + (x == x ? 2 : 0)) & ~3u) | (tag & 3));
  }

  // An op's result. It goes among the row's hidden states too, if a drafter reads this pass's.
  template <class Op> DEVICE void put(At at, float x) {
    publish(Op::output(at, sibling), x, Op::tag(*this));
    if constexpr (Op::EXPORTS) {
      if (Op::exported_at(*this) < 0 || !row(at.row).count) return;
      const Sequence& own = sequence(at.row);
      auto* states = (typename Op::State::Bits*)(own.cache + (u64)own.capacity * KV_BYTES);
      store_relaxed(states + (u64)row(at.row).position * STATES + Op::exported_at(*this) + at.i, Op::State::narrow(x));
    }
  }
};
