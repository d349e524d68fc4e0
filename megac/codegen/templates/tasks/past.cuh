// Which cached positions a task reads, and the producer's copies of them.
//
// Positions go in blocks of KV_ROWS, counted back from the last, so that no copy touches a row that is not yet
// written. A tile of blocks takes two slots: its keys, then its values, each as [block][strip][row][piece ^ row].

struct Span {
  int first, stop;

  DEVICE int blocks() const { return (u32)(stop - first + KV_ROWS - 1) / KV_ROWS; }
  DEVICE int start(int block) const { return stop - KV_ROWS * (blocks() - block); }  // block 0 may start before `first`
};

template <class Op> struct Past {
  static constexpr int STRIP = STRIP_BYTES / sizeof(typename Op::Cached::Bits), STRIPS = divide_up(Op::HEAD_SIZE, STRIP);
  static constexpr int BOX_BYTES = KV_ROWS * STRIP_BYTES, TILE = SLOT_BYTES / BOX_BYTES / STRIPS;
  static constexpr int GROUP = Op::HEADS / Op::KV_HEADS;

  u32 position, length, parts;  // with no parts, attention reads the past itself

  DEVICE Past(const Role& role, int sequence) : position(role.position(sequence)) {
    length = Op::window(role) ? lesser(position, Op::window(role) - 1) : position;
    parts = length > Op::SPLIT_ABOVE ? lesser(Op::SPLITS, (length + Op::SPLIT_STEP - 1) / Op::SPLIT_STEP) : 0;
  }
  DEVICE Span unsplit() const { return {(int)(parts ? position : position - length), (int)position}; }
  DEVICE Span part(u32 k) const {
    const u32 blocks = divide_up(length, KV_ROWS);
    return {(int)position - lesser(length, (k + 1) * blocks / parts * KV_ROWS), (int)(position - k * blocks / parts * KV_ROWS)};
  }

  // How many query heads, from `head` on and short of `stop`, share one read.
  static DEVICE int together(int head, int stop) { return lesser(Op::TOGETHER, lesser(stop - head, GROUP - head % GROUP)); }
};

// A split-KV op's item.
template <class Op> struct Item {
  int part, sequence, head;  // the first of its query heads

  DEVICE Item(u32 k) : part(k / Op::KV_HEADS / BATCH), sequence(k / Op::KV_HEADS % BATCH), head(k % Op::KV_HEADS * Past<Op>::GROUP) {}
  DEVICE int end() const { return head + Past<Op>::GROUP; }
};

template <class Op> DEVICE void copy_past(Producer& p, int sequence, int head, Span span, u64 policy) {
  typedef Past<Op> Cut;
  if (!span.blocks()) return;
  const Source<STRIP_BYTES / Cut::STRIP, 3> cache(p.launch.sequences[sequence].maps + Op::CACHE);
  const int keys = 2 * p.layer * Op::KV_HEADS + head / Cut::GROUP;
  p.see_appends();
#pragma unroll 1
  for (int first = 0; first < span.blocks(); first += Cut::TILE) {
    const int blocks = lesser(Cut::TILE, span.blocks() - first), strips = blocks * Cut::STRIPS * KV_ROWS / UNIT_ROWS;
#pragma unroll 1
    for (int side = 0; side < 2; side++) {
      if (!p.claim_slot(2 * WARPS * IN_FLIGHT - strips)) return;
      u64* full = &p.shared.full[p.cursor.slot];
      begin_copies(full, blocks * Cut::STRIPS * Cut::BOX_BYTES);
#pragma unroll 1
      for (int block = 0; block < blocks; block++) {
#pragma unroll
        for (int strip = 0; strip < Cut::STRIPS; strip++) {
          u8* to = p.shared.ring[p.cursor.slot] + (block * Cut::STRIPS + strip) * Cut::BOX_BYTES;
          cache.template copy<KV_ROWS>(to, strip * Cut::STRIP, span.start(first + block), keys + side * Op::KV_HEADS, full, policy);
        }
      }
      p.leave_slot(strips);
    }
  }
}

// A short past is worth keeping in the L2 cache from one token to the next.
template <class Op> DEVICE void attention(Producer& p, int start, int stop) {
#pragma unroll 1
  for (int head = start; head < stop; head += Past<Op>::together(head, stop)) {
#pragma unroll 1
    for (int sequence = 0; sequence < BATCH; sequence++)
      copy_past<Op>(p, sequence, head, Past<Op>(p, sequence).unsplit(), evict_normal_policy());
  }
}

template <class Op> DEVICE void split_kv(Producer& p, int start, int stop) {
#pragma unroll 1
  for (int k = start; k < stop; k++) {
    const Item<Op> item(k);
    const Past<Op> past(p, item.sequence);
#pragma unroll 1
    for (int head = item.head; item.part < past.parts && head < item.end(); head += Op::TOGETHER)
      copy_past<Op>(p, item.sequence, head, past.part(item.part), p.policy);
  }
}
