// Which cached positions a task reads, and the producer's copies of them.
//
// Positions go in blocks of KV_ROWS, counted back from the last, so that no copy touches one that is not yet
// written. A tile of blocks takes two slots: its keys, then its values, each as [block][strip][position][piece ^ position].
// A wide head's keys take several slots, and so do its values. In latent attention the keys serve as the values.

struct Span {
  int first, stop;

  DEVICE int blocks() const { return (u32)(stop - first + KV_ROWS - 1) / KV_ROWS; }
  DEVICE int start(int block) const { return stop - KV_ROWS * (blocks() - block); }  // block 0 may start before `first`
};

template <class Op> struct Past {
  static constexpr int STRIP = STRIP_BYTES / sizeof(typename Op::Cached::Bits), STRIPS = divide_up(Op::HEAD_SIZE, STRIP);
  static constexpr int BOX_BYTES = KV_ROWS * STRIP_BYTES, SLOT_BOXES = SLOT_BYTES / BOX_BYTES, TILE = Op::TILE, SIDES = Op::LATENT ? 1 : 2;
  static constexpr int GROUP = Op::HEADS / Op::KV_HEADS;

  // All rows of a run read the cache below `stop`, the run's first position. A run is cut into bundles: this row's has
  // `rows` rows from `lead` on. The lead's window reaches furthest back, over `length` positions.
  u32 stop, window, earlier;  // the last counts the run's rows before this one
  u32 lead, rows, length, splits;  // with no splits, attention reads each row's past itself

  DEVICE Past(const Role& role, int k) : window(Op::window(role)) {
    const Row row = role.row(k);
    earlier = BATCH == 1 ? 0 : k - row.first, stop = row.position - earlier;
    const u32 before_lead = earlier - earlier % Op::BUNDLE;
    lead = row.first + before_lead, rows = Op::BUNDLE == 1 ? 1 : lesser(Op::BUNDLE, row.count - before_lead), length = reach(before_lead);
    splits = length > Op::SPLIT_ABOVE ? lesser(Op::SPLITS * rows, (length + Op::SPLIT_STEP - 1) / Op::SPLIT_STEP) : 0;
  }
  // How many cached positions the run's n-th row attends to.
  DEVICE u32 reach(int n) const { return window ? lesser(stop, BATCH == 1 ? window - 1 : greater(window - 1 - n, 0)) : stop; }
  DEVICE int earlier_in_window() const { return window ? lesser(earlier, window - 1) : earlier; }
  // Where the lead's window starts, which may be before position 0. Each later row's starts one later.
  DEVICE int window_start() const { return window ? (int)(stop + earlier - earlier % Op::BUNDLE - (window - 1)) : -BATCH; }

  DEVICE Span unsplit() const { return {(int)(splits ? stop : stop - reach(earlier)), (int)stop}; }
  DEVICE Span split(u32 k) const {
    const u32 blocks = divide_up(length, KV_ROWS);
    return {(int)stop - lesser(length, (k + 1) * blocks / splits * KV_ROWS), (int)(stop - k * blocks / splits * KV_ROWS)};
  }

  // How many query heads, from `head` on and short of `stop`, share one read.
  static DEVICE int together(int head, int stop) { return lesser(Op::TOGETHER, lesser(stop - head, GROUP - head % GROUP)); }
};

// A split-KV op's item. Each row has SPLITS for each ITEM_HEADS query heads, and the rows of a bundle pool theirs.
template <class Op> struct Item {
  static constexpr int SPLIT_ITEMS = Op::HEADS / Op::ITEM_HEADS;
  const int row, head;  // the first of its query heads
  const Past<Op> past;
  const int split;

  DEVICE Item(const Role& role, u32 k)
      : row(BATCH == 1 ? 0 : k / SPLIT_ITEMS / Op::SPLITS), head(k % SPLIT_ITEMS * Op::ITEM_HEADS), past(role, row),
        split(k / SPLIT_ITEMS - past.lead * Op::SPLITS) {}
  DEVICE bool active() const { return split < past.splits; }
  DEVICE int end() const { return head + Op::ITEM_HEADS; }
};

template <class Op> DEVICE void copy_past(Producer& p, int row, int head, Span span, u64 policy) {
  typedef Past<Op> Cut;
  if (!span.blocks()) return;
  const Source<STRIP_BYTES / Cut::STRIP, 3> cache(p.sequence(row).maps + Op::CACHE);
  const int keys = Cut::SIDES * Op::layer(p) * Op::KV_HEADS + head / Cut::GROUP;
  p.await_last_step();
#pragma unroll 1
  for (int first = 0; first < span.blocks(); first += Cut::TILE) {
    const int blocks = lesser(Cut::TILE, span.blocks() - first);
#pragma unroll 1
    for (int slot = 0, slots = divide_up(blocks * Cut::STRIPS, Cut::SLOT_BOXES); Op::WIDE && slot < Cut::SIDES * slots; slot++) {
      const int side = slot >= slots, from = (slot - side * slots) * Cut::SLOT_BOXES, boxes = lesser(Cut::SLOT_BOXES, blocks * Cut::STRIPS - from);
      if (!p.claim_slot()) return;
      u64* full = &p.shared.full[p.cursor.slot];
      begin_copies(full, boxes * Cut::BOX_BYTES);
#pragma unroll 1
      for (int box = from; box < from + boxes; box++) {
        u8* to = p.shared.ring[p.cursor.slot] + (box - from) * Cut::BOX_BYTES;
        cache.template copy<KV_ROWS>(to, box % Cut::STRIPS * Cut::STRIP, span.start(first + box / Cut::STRIPS), keys + side * Op::KV_HEADS, full, policy);
      }
      p.leave_slot();
    }
#pragma unroll 1
    for (int side = 0; !Op::WIDE && side < 2; side++) {
      if (!p.claim_slot()) return;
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
      p.leave_slot();
    }
  }
}

// A short past is worth keeping in the L2 cache from one token to the next.
template <class Op> DEVICE void attention(Producer& p, int start, int stop) {
  p.await_rows();
#pragma unroll 1
  for (int head = start; head < stop; head += Past<Op>::together(head, stop)) {
#pragma unroll 1
    for (int row = 0; row < BATCH; row++) copy_past<Op>(p, row, head, Past<Op>(p, row).unsplit(), evict_normal_policy());
  }
}

template <class Op> DEVICE void split_kv(Producer& p, int start, int stop) {
  p.await_rows();
#pragma unroll 1
  for (int k = start; k < stop; k++) {
    const Item<Op> item(p, k);
#pragma unroll 1
    for (int head = item.head; item.active() && head < item.end(); head += Op::TOGETHER)
      copy_past<Op>(p, item.row, head, item.past.split(item.split), p.policy);
  }
}
