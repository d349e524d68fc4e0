// What a task exchanges with its peers: the same task on every rank, its own among them.
//
// A rank's inbox has [copy][sender][row][word] for each op that exchanges. A word has 32 bits of value under a stamp,
// which counts the op's runs in this launch. So it needs no counter and no fence, and takes one trip across the link.

constexpr u32 FROM_A_RANK = 1;  // the detail of a wait for tags

template <class Op> struct Exchange {
  u64 words[RANKS] = {};
  bool whole = true;  // unless the wait gave up

  static DEVICE u32 place(const Consumer& c, int sender, At at) {
    return Op::INBOX + (((u32)Op::exchange(c) % Op::COPIES * RANKS + sender) * BATCH + at.row) * Op::EXCHANGED + at.i;
  }

  static DEVICE void send(const Consumer& c, At at, u32 value) {
#pragma unroll
    for (int rank = 0; rank < RANKS; rank++) store_to_rank(c.launch.inboxes[rank] + place(c, c.launch.rank, at), (u64)Op::exchange(c) << 32 | value);
  }

  // A whole warp receives together. The lanes that are not `active` only wait with it.
  DEVICE Exchange(Consumer& c, At at, bool active) {
    c.until(TAGS, FROM_A_RANK, [&] {
      if (!active) return true;
#pragma unroll
      for (int rank = 0; rank < RANKS; rank++) words[rank] = load_from_rank(c.launch.inbox + place(c, rank, at));
      whole = true;
#pragma unroll
      for (int rank = 0; rank < RANKS; rank++) whole &= words[rank] >> 32 == Op::exchange(c);
      return whole;
    });
  }

  // It chooses among the registers, which an index would put into local memory.
  DEVICE float operator[](int wanted) const {
    u32 found = 0;
#pragma unroll
    for (int rank = 0; rank < RANKS; rank++) found = rank == wanted ? words[rank] : found;
    return from_bits(found);
  }
  DEVICE float sum() const { return tree_sum<RANKS>([&](int rank) { return from_bits(words[rank]); }); }
};

// How a step ends, from the mildest way to the gravest.
enum Ending : u32 { GOES_ON, ENDS, ENDS_WITHOUT_TOKENS, GAVE_UP };

// Each warp that chooses takes the first rank's token, and the gravest of the ranks' endings. A rank has joined its SMs
// by then, so all the SMs of all the ranks hear the same. The hosts' samplers, masks and cancelling may thus differ.
template <class Op> DEVICE Ending agree(Consumer& c, u32& token, Ending own) {
  const At at{c.warp, 2 * block_index() + c.lane % 2};
  if (c.lane < 2) Exchange<Op>::send(c, at, c.lane ? own : token);
  const Exchange<Op> heard(c, at, c.lane < 2);
  u32 gravest = heard.whole ? GOES_ON : GAVE_UP;
#pragma unroll
  for (int rank = 0; rank < RANKS; rank++) gravest = c.lane == 1 && (u32)heard.words[rank] > gravest ? heard.words[rank] : gravest;
  token = warp_max(c.lane ? 0 : (u32)heard.words[0]), gravest = warp_max(gravest);
  if (gravest == GAVE_UP && c.lane == 0) raise_to(c.launch.halt, ANOTHER_RANK);
  return (Ending)gravest;
}
