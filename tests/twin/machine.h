// A hostile GPU on one CPU thread.
//
// Each CUDA thread is a fiber. A seeded scheduler runs one warp at a time, and stalls whole SMs and
// single warps for long stretches. Relaxed stores and bulk copies land late and out of order. Every
// global access must fall, aligned, inside an allocation. The first fault ends the launch.
//
// With several ranks it is as many GPUs, which stall as wholes too. Each reaches only its own allocations, and the
// inboxes, and those only at .sys scope.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <utility>
#include <vector>

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;

namespace twin {

constexpr u64 NEVER = ~0ull, TICK_NS = 2000, STACK_BYTES = 48 << 10;

struct Piece { void* to; u8 bytes[16]; };

struct Fiber {
  std::vector<Piece> pieces;  // copied, and not yet tied to a barrier
  jmp_buf context;
  std::unique_ptr<char[]> stack;
  int sm, thread;
  u64 wake_at = 0;
  const void* sleeps_on = nullptr;
  bool started = false, exited = false;
};

// A barrier of `count` threads. Each brings a few words, and may read everyone's until it arrives twice more.
struct Meeting {
  int arrived = 0, round = 0;
  u32 words[2][32][8];
  bool any[2] = {};
};

struct Store { u64 at; u64 value; int bytes; };

struct Sm {
  std::vector<u8> memory;
  u8* shared;
  std::vector<Fiber> fibers;
  std::vector<Meeting> warps;
  std::vector<u64> stalled_until;  // of each warp
  Meeting block, named;
  std::map<u8*, std::vector<Store>> stores;  // issued and not landed, oldest first for each address
  int copies = 0;
};

typedef std::vector<std::pair<u64, u64>> Allocations;

struct Machine {
  std::vector<Sm> sms;  // of one rank after another
  int blocks = 0;  // of each
  std::vector<Allocations> allocations;  // of each rank, and then the inboxes
  std::multimap<u64, std::function<void()>> events;
  std::function<void()> kernel;
  std::mt19937_64 random;
  u64 now = 0, shared_bytes = 0;
  Fiber* current = nullptr;
  jmp_buf scheduler;
  char fault[256] = {};
};

inline thread_local Machine* machine;

inline Sm& sm() { return machine->sms[machine->current->sm]; }
inline int rank() { return machine->current->sm / machine->blocks; }
inline u64 below(u64 n) { return machine->random() % n; }
inline u64 latency() { return below(16) ? below(40) : below(1500); }
inline void later(u64 ticks, std::function<void()> action) { machine->events.emplace(machine->now + ticks, std::move(action)); }

inline void yield() {
  if (!_setjmp(machine->current->context)) _longjmp(machine->scheduler, 1);
}

inline void require(bool holds, const char* what) {
  if (holds) return;
  snprintf(machine->fault, sizeof machine->fault, "SM %d, thread %d: %s", machine->current->sm, machine->current->thread, what);
  _longjmp(machine->scheduler, 1);
}

inline void sleep_on(const void* channel, u64 until) {
  machine->current->sleeps_on = channel, machine->current->wake_at = until;
  yield();
}

inline void wake(Sm& on, const void* channel, int first = 0, int last = 1 << 30) {
  for (int k = first; k < std::min<int>(last, on.fibers.size()); k++)
    if (on.fibers[k].sleeps_on == channel) on.fibers[k].sleeps_on = nullptr, on.fibers[k].wake_at = 0;
}

// Returns the half of the meeting's slots that this round used.
inline int meet(Meeting& meeting, int first, int count) {
  const int half = meeting.round & 1;
  if (++meeting.arrived < count) sleep_on(&meeting, NEVER);
  else meeting.arrived = 0, meeting.round++, meeting.any[half ^ 1] = false, wake(sm(), &meeting, first, first + count), yield();
  return half;
}

inline const u32 (*exchange(std::initializer_list<u32> words))[8] {
  const int thread = machine->current->thread;
  Meeting& warp = sm().warps[thread / 32];
  std::copy(words.begin(), words.end(), warp.words[warp.round & 1][thread % 32]);
  return warp.words[meet(warp, thread / 32 * 32, 32)];
}

inline bool is_inside(const Allocations& allocations, const void* p, u64 bytes) {
  const auto after = std::upper_bound(allocations.begin(), allocations.end(), std::pair{(u64)p, NEVER});
  return after != allocations.begin() && (u64)p + bytes <= after[-1].second;
}

inline void check_global(const void* p, u64 bytes, u64 alignment, bool to_inbox = false) {
  require((u64)p % alignment == 0, "a misaligned global access");
  if (is_inside(to_inbox ? machine->allocations.back() : machine->allocations[rank()], p, bytes)) return;
  require(false, is_inside(machine->allocations.back(), p, bytes) ? "an access to an inbox at .gpu scope" : "a global access out of bounds");
}

inline void check_shared(const void* p, u64 bytes) {
  require((u64)p % 16 == 0 && p >= sm().shared && (u8*)p + bytes <= sm().shared + machine->shared_bytes, "a copy outside shared memory, or misaligned");
}

inline void land(Sm& on, u8* p, u64 until) {
  const auto found = on.stores.find(p);
  if (found == on.stores.end()) return;
  std::vector<Store>& queue = found->second;
  while (!queue.empty() && queue[0].at <= until) memcpy(p, &queue[0].value, queue[0].bytes), queue.erase(queue.begin());
  if (queue.empty()) on.stores.erase(found);
}

inline void land_all(Sm& on) {
  while (!on.stores.empty()) land(on, on.stores.begin()->first, NEVER);
}

inline void store(void* to, u64 value, int bytes, bool to_inbox = false) {
  check_global(to, bytes, bytes, to_inbox);
  Sm& own = sm();
  std::vector<Store>& queue = own.stores[(u8*)to];
  const u64 at = std::max(machine->now + 1 + (to_inbox ? 4 : 1) * latency(), queue.empty() ? 0 : queue.back().at);
  queue.push_back({at, value, bytes});
  later(at - machine->now, [&own, to, at] { land(own, (u8*)to, at); });
}

// An SM sees its own stores at once.
inline void load(void* to, const void* from, int bytes, bool from_inbox = false) {
  check_global(from, bytes, bytes, from_inbox);
  memcpy(to, from, bytes);
  const auto& stores = sm().stores;
  for (auto own = stores.lower_bound((u8*)from); own != stores.end() && own->first < (u8*)from + bytes; ++own)
    memcpy((u8*)to + (own->first - (u8*)from), &own->second.back().value, own->second.back().bytes);
}

inline void start_fiber() {
  machine->kernel();
  Sm& own = sm();
  machine->current->exited = true, machine->current->wake_at = NEVER;
  const bool last = std::all_of(own.fibers.begin(), own.fibers.end(), [](const Fiber& f) { return f.exited; });
  require(!last || !own.copies, "the block exits with a copy in flight");
  _longjmp(machine->scheduler, 1);
}

__attribute__((noinline)) inline void resume(Fiber& fiber) {
  machine->current = &fiber, fiber.sleeps_on = nullptr;
  if (_setjmp(machine->scheduler)) return;
  if (fiber.started) _longjmp(fiber.context, 1);
  ucontext_t context;
  getcontext(&context);
  fiber.started = true, fiber.stack.reset(new char[STACK_BYTES]);
  context.uc_stack = {fiber.stack.get(), 0, STACK_BYTES}, context.uc_link = nullptr;
  makecontext(&context, start_fiber, 0);
  setcontext(&context);
}

inline void run(Machine& m, int ranks, int threads) {
  machine = &m;
  const int warps = threads / 32, blocks = ranks * m.blocks;
  m.sms.resize(blocks);
  for (int s = 0; s < blocks; s++) {
    Sm& on = m.sms[s];
    on.memory.assign(m.shared_bytes + 1024, 0xff);
    on.shared = (u8*)(((u64)on.memory.data() + 1023) & ~1023ull);
    on.fibers.resize(threads), on.warps.resize(warps), on.stalled_until.resize(warps);
    for (int t = 0; t < threads; t++) on.fibers[t].sm = s, on.fibers[t].thread = t;
  }
  for (int running = blocks * threads; running && !m.fault[0]; m.now++) {
    while (!m.events.empty() && m.events.begin()->first <= m.now) m.events.extract(m.events.begin()).mapped()();
    Sm& on = m.sms[below(blocks)];
    const int warp = below(warps), flip = below(32);
    if (!below(1000 * blocks)) std::fill(on.stalled_until.begin(), on.stalled_until.end(), m.now + below(3000));
    if (ranks > 1 && !below(4000 * blocks))
      for (int s = below(ranks) * m.blocks, end = s + m.blocks, ticks = below(8000); s < end; s++) m.sms[s].stalled_until.assign(warps, m.now + ticks);
    if (!below(300)) on.stalled_until[warp] = m.now + below(300);
    for (int lane = 0; lane < 32 && on.stalled_until[warp] <= m.now && !m.fault[0]; lane++) {
      Fiber& fiber = on.fibers[32 * warp + (lane ^ flip)];
      if (fiber.wake_at <= m.now) resume(fiber), running -= fiber.exited;
    }
    if (m.now % 4096 == 0 && m.events.empty()) {
      const auto idle = [](const Fiber& f) { return f.wake_at == NEVER || f.sleeps_on == machine; };  // the latter only keeps the time
      const auto stuck = [&](const Sm& s) { return std::all_of(s.fibers.begin(), s.fibers.end(), idle); };
      const auto at_barrier = [](const Sm& s) { return std::any_of(s.fibers.begin(), s.fibers.end(), [](auto& f) { return f.wake_at == NEVER && !f.exited; }); };
      if (std::any_of(m.sms.begin(), m.sms.end(), at_barrier) && std::all_of(m.sms.begin(), m.sms.end(), stuck)) strcpy(m.fault, "every thread is stuck at a barrier");
    }
  }
  for (Sm& on : m.sms) land_all(on);
}

}  // namespace twin
