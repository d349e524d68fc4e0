// One thread of each block bounds all the waits of the others, so that a wait is only a few instructions.

constexpr u64 RUNNING = 0;
constexpr u32 NOWHERE = ~0u;

enum Party { THE_CONSUMERS, THE_PRODUCER, PARTIES };
enum Patience { WHOLE, ONLY_FOR_COPIES, NONE };

struct Watch {
  volatile u32 steps[PARTIES], places[PARTIES];  // A party leaves its place here whenever it finds that it must wait on.
  volatile u8 ended[PARTIES];
  u32 patience;

  DEVICE void start() {
    for (int party = 0; party < PARTIES; party++) places[party] = NOWHERE, ended[party] = false;
    patience = WHOLE;
  }
  static DEVICE u32 place(int turn, Awaited awaited, u32 detail) { return turn << 14 | awaited << 12 | detail; }

  // The block stops waiting for other SMs once a party has been in one phase for too long, or another block has given up.
  // It then reaches the end of the step, and exits there. It keeps to the ring unless that takes too long as well.
  DEVICE void keep(u64* halt) {
    constexpr u32 UNUSUAL = 50000, LONGEST_GAP = 50000000;  // a longer gap means that the GPU was taken away
    u64 phases[PARTIES] = {};
    u32 waited[PARTIES] = {};
    for (u32 last = nanoseconds(); !(ended[THE_CONSUMERS] && ended[THE_PRODUCER]); rest()) {
      const u32 now = nanoseconds(), gap = now - last < LONGEST_GAP ? now - last : LONGEST_GAP;
      last = now;
#pragma unroll
      for (int party = 0; party < PARTIES; party++) {
        const u32 place = places[party];
        if (waited[party] <= PATIENCE_NS) waited[party] += gap;
        if (place == NOWHERE) continue;
        places[party] = NOWHERE;
        const u64 phase = (u64)(steps[party] + 1) << 16 | place >> 14;
        if (phase != phases[party]) phases[party] = phase, waited[party] = 0;
        if (waited[party] <= PATIENCE_NS && (patience != WHOLE || waited[party] < UNUSUAL || load_relaxed(halt) == RUNNING)) continue;
        raise_to(halt, ~(phase << 24 | block_index() << 14 | place % (1 << 14)));
        store_flag(&patience, patience == WHOLE ? ONLY_FOR_COPIES : NONE);
        waited[THE_CONSUMERS] = waited[THE_PRODUCER] = 0;
      }
    }
  }
};
