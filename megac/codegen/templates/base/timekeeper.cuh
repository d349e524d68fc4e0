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
    u64 seen[PARTIES] = {};  // each party's last place, as the halt word has it: its phase is above bit 24
    u32 in_phase[PARTIES] = {}, silent[PARTIES] = {LONGEST_GAP, LONGEST_GAP};  // for how long
    for (u32 last = nanoseconds(); !(ended[THE_CONSUMERS] && ended[THE_PRODUCER]); rest()) {
      const u32 now = nanoseconds(), gap = now - last < LONGEST_GAP ? now - last : LONGEST_GAP;
      last = now;
      bool gives_up = false;
#pragma unroll
      for (int party = 0; party < PARTIES; party++) {
        if (in_phase[party] <= PATIENCE_NS) in_phase[party] += gap;
        if (silent[party] < LONGEST_GAP) silent[party] += gap;
        const u32 place = places[party];
        if (place == NOWHERE) continue;
        places[party] = NOWHERE, silent[party] = 0;
        const u64 phase = (u64)(steps[party] + 1) << 16 | place >> 14;
        if (phase != seen[party] >> 24) in_phase[party] = 0;
        seen[party] = phase << 24 | block_index() << 14 | place % (1 << 14);
        gives_up |= in_phase[party] > PATIENCE_NS || (patience == WHOLE && in_phase[party] > UNUSUAL && load_relaxed(halt) != RUNNING);
      }
      if (!gives_up) continue;
#pragma unroll
      for (int party = 0; party < PARTIES; party++) {
        if (silent[party] < LONGEST_GAP) raise_to(halt, ~seen[party]);  // the earliest place in program order stays
        in_phase[party] = 0;
      }
      store_flag(&patience, patience == WHOLE ? ONLY_FOR_COPIES : NONE);
    }
  }
};
