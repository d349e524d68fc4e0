// What the threads of a block share, and how they wait.

constexpr int CONSUMERS = 32 * WARPS;
constexpr int UNIT_BYTES = SLOT_BYTES / 2;  // laid out as [strip][row][16-byte piece ^ row]
constexpr u64 RUNNING = ~0ull;

// Keep in step with Launch in megac/runtime/launch.py.
struct Launch {
  u32* arena;
  const u64* addresses;  // of the vector weights, the tables and the caches
  const TensorMap* maps;
  u64* halt;  // RUNNING; else the earliest place at which a wait gave up, or 0 where the host cancelled
  u32* length;  // of the sequence, when the kernel ends
  const u32* stops;
  u32* tokens;
  float* logits;  // [steps, vocabulary], or null
  int stop_count, prompt_length, steps;
};

struct alignas(16) Task { int kind, start, stop, zero; };  // kind 0 is no task

struct Shared {
  u8 ring[SLOTS][SLOT_BYTES];
  alignas(16) u8 staging[STAGING_BYTES];
  Task tasks[PHASES];
  u64 full[SLOTS], empty[SLOTS], addresses[ADDRESSES];
  float dots[WARPS][ROUND_DOTS], totals[TOTALS][WARPS];
  u32 best[2][WARPS], finished;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the schedule counted too little shared memory");

struct Cursor {
  int slot = 0;
  u32 lap = 0;
  DEVICE void advance() {
    if (++slot == SLOTS) slot = 0, lap ^= 1;
  }
};

// Keep in step with megac/runtime/stall.py.
enum Awaited { COUNTER, TAGS, COPY };

// Where a thread is in the program. Once it gives up a wait it skips all later waits for other SMs, so
// it reaches the end of the step, and the block exits there. It keeps to the ring unless that failed too.
struct Role {
  Shared& shared;
  const Launch& launch;
  int step = 0, layer = 0, turn = 0;  // the turn is the phase's place in the unrolled step
  bool gave_up = false, ring_failed = false;
  Cursor cursor;

  DEVICE Role(Shared& shared, const Launch& launch) : shared(shared), launch(launch) {}

  DEVICE Task begin(int phase, int phase_turn) {
    turn = phase_turn;
    return shared.tasks[phase];
  }

  // The one loop in which any thread waits for another SM or for a copy.
  template <class Done> DEVICE void until(Awaited awaited, u32 detail, Done done) {
    constexpr u32 POLLS_A_CHECK = 64, LONGEST_GAP = 50000000;  // a longer gap means that the GPU was taken away
    bool& skip = awaited == COPY ? ring_failed : gave_up;
    for (u32 polls = 0, waited = 0, last = 0; !skip && !done();) {
      if (++polls % POLLS_A_CHECK) continue;
      const u32 now = nanoseconds(), gap = polls == POLLS_A_CHECK ? 0 : now - last;
      waited += gap < LONGEST_GAP ? gap : LONGEST_GAP;
      last = now;
      skip = waited > PATIENCE_NS || (awaited != COPY && load_relaxed(launch.halt) != RUNNING);
      if (skip) lower_to(launch.halt, (u64)(step + 1) << 40 | (u64)turn << 24 | block_index() << 14 | awaited << 12 | detail);
    }
  }
};

struct Count { int offset, value; };

// One of the threads that compute.
struct Consumer : Role {
  int thread, warp, lane;
  u32 token = 0;
  bool stopped = false;

  DEVICE Consumer(Shared& shared, const Launch& launch) : Role(shared, launch) {}

  // The compiler cannot see that `zero` is 0. So it hoists no task's addresses out of the layer
  // loop, where those of all the tasks together would spill.
  DEVICE Task begin(int phase, int phase_turn) {
    const Task task = Role::begin(phase, phase_turn);
    thread = (thread_index() + task.zero) & (CONSUMERS - 1), warp = thread / 32, lane = thread % 32;
    return task;
  }

  static DEVICE void sync() { sync_threads<CONSUMERS>(); }
  template <class T> DEVICE typename T::Bits* address(int slot) const { return (typename T::Bits*)shared.addresses[slot]; }

  // The last warp polls, a lane for each counter.
  template <bool ACQUIRE, class... Counts> DEVICE void wait(Counts... counts) {
    if (warp == WARPS - 1 && lane < sizeof...(Counts)) {
      int k = 0, offset = 0, value = 0;
      ((offset = lane >= k ? counts.offset : offset, value = lane >= k++ ? counts.value : value), ...);
      const u32* counter = launch.arena + offset;
      until(COUNTER, lane, [&] { return (int)(ACQUIRE ? load_acquire(counter) : load_relaxed(counter)) >= value; });
    }
    sync();
  }

  // Every task ends with a sync before this, so all its reads are done and all its writes are issued.
  // That sync is also what orders an SM's own queue.
  template <bool RELEASE> DEVICE void signal(int offset) {
    if (thread == 0) RELEASE ? increment_release(launch.arena + offset) : increment_relaxed(launch.arena + offset);
  }

  // The two low bits are rounded away in an untagged buffer too, so both hand-overs give the same bits.
  DEVICE void publish(int word, float x, u32 tag) {
    store_relaxed(launch.arena + word, ((to_bits(x) + (x == x ? 2 : 0)) & ~3u) | (tag & 3));
  }
};
