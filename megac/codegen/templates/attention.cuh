// Attention for a range of query heads, one after another.
//
// Each sequence has a team of threads. In it, a group of lanes shares a position, eight dimensions to a
// lane, and keeps a running softmax over its positions. The first load of cached keys and values comes
// before the wait for the query.

template <class Op> struct Attender {
  typedef typename Op::Cached T;
  typedef typename T::Bits Bits;
  static constexpr int SIZE = Op::HEAD_SIZE, LANES = power_of_two_above(SIZE / 8), GROUPS = TEAM / LANES;
  static constexpr int WORDS = 2 * sizeof(Bits), LOADS = 28 / WORDS, GROUP_HEADS = Op::HEADS / Op::KV_HEADS;
  // LOADS is as many rows of keys, and of values, as a thread can hold without spilling.
  static constexpr int AHEAD = 4;  // rounds of loads that are prefetched
  static constexpr float LOG2_E = 1.4426950408889634f;

  struct Scratch {
    alignas(16) float query[SIZE + 4], key[SIZE + 4], value[SIZE + 4], partial[TEAM / 32][SIZE + 4];
  };
  static_assert(BATCH * sizeof(Scratch) <= STAGING_BYTES, "the schedule counted too little room for attention");

  Consumer& c;
  const Sequence& sequence = c.launch.sequences[c.sequence()];
  Scratch& scratch = ((Scratch*)c.shared.staging)[c.sequence()];
  const int position = c.position(c.sequence()), group = c.member() / LANES, dim = c.thread % LANES * 8;
  const bool active = 8 * LANES == SIZE || dim < SIZE;
  float query[8], out[8], top, sum;

  DEVICE Attender(Consumer& c) : c(c) {}

  // A row past the end keeps what it held, and gets no weight.
  DEVICE void load(u32 (&rows)[LOADS][WORDS], const Bits* from, int first) const {
    const u32* row = (const u32*)(from + (first + group) * SIZE + dim);
    const int left = active ? position - first - group : 0;
#pragma unroll
    for (int n = 0; n < LOADS; n++) {
#pragma unroll
      for (int w = 0; w < WORDS; w += 4) {
        if (n * GROUPS < left) load_relaxed4(rows[n] + w, row + n * GROUPS * SIZE / 8 * WORDS + w);
      }
    }
  }

  template <class Key> DEVICE float score(Key key) const {
    float dot = 0;
#pragma unroll
    for (int j = 0; j < 8; j++) dot += query[j] * key(j);
    return lane_sum<1, LANES>(dot) * Op::SCALE;
  }

  static DEVICE float capped(float score) { return Op::SOFTCAP > 0 ? Op::SOFTCAP * tanhf(divide(score, Op::SOFTCAP)) : score; }

  // A group's lanes hold the same scores, so each caps just one if there are enough.
  DEVICE void cap(float (&scores)[LOADS]) const {
    constexpr bool SHARED = Op::SOFTCAP > 0 && LANES >= LOADS;
    float own = scores[0];
#pragma unroll
    for (int n = 1; n < LOADS; n++) own = c.lane % LANES == n ? scores[n] : own;
    own = capped(own);
#pragma unroll
    for (int n = 0; n < LOADS; n++) scores[n] = SHARED ? shuffle(own, c.lane / LANES * LANES + n) : capped(scores[n]);
  }

  // Asks the L2 cache for the keys and values of some positions, which the loads then find there.
  DEVICE void prefetch(const Bits* keys, const Bits* values, int first, int count) const {
    const int bytes = (lesser(position, first + count) - first) * SIZE * (int)sizeof(Bits);
    if (c.member() == 0 && bytes > 0) prefetch_bytes(keys + first * SIZE, bytes), prefetch_bytes(values + first * SIZE, bytes);
  }

  static DEVICE float weight(float score, float top) { return power_of_two((score - top) * LOG2_E); }

  DEVICE void raise_top(float new_top) {
    const float shrink = weight(top, new_top);
    top = new_top, sum *= shrink;
#pragma unroll
    for (int j = 0; j < 8; j++) out[j] *= shrink;
  }

  // Computes this position's query, key and value, and appends the last two to the cache.
  DEVICE void take_current(int head, Bits* keys, Bits* values, bool waits) {
    constexpr int N = divide_up(SIZE, TEAM);
    struct {
      typename Op::Query query;
      typename Op::Key key;
      typename Op::Value value;
    } current[N];
    const auto each = [&](auto action) {
#pragma unroll
      for (int n = 0; n < N; n++) {
        const int d = n * TEAM + c.member();
        if (d < SIZE) action(current[n], At{c.sequence(), head * SIZE + d}, At{c.sequence(), head / GROUP_HEADS * SIZE + d}, d);
      }
    };
    each([&](auto& now, At q, At kv, int) { now.query.prefetch(c, q), now.key.prefetch(c, kv), now.value.prefetch(c, kv); });
    if (waits) Op::wait(c);
    each([&](auto& now, At q, At kv, int) { now.query.fetch(c, q), now.key.fetch(c, kv), now.value.fetch(c, kv); });
    each([&](auto& now, At q, At kv, int) {
      c.until(TAGS, 0, [&] { return refresh(c, now.query, q) & refresh(c, now.key, kv) & refresh(c, now.value, kv); });
    });
    // Sums over the head, such as a norm's: the k-th of the query, the key and the value at a time.
    constexpr int LEVELS = greater(Op::Query::TOTALS, greater(Op::Key::TOTALS, Op::Value::TOTALS));
    float totals[3][LEVELS + 1] = {};
#pragma unroll
    for (int k = 0; k < LEVELS; k++) {
      const bool has[3] = {k < Op::Query::TOTALS, k < Op::Key::TOTALS, k < Op::Value::TOTALS};
      float sums[3] = {};
      each([&](auto& now, At q, At kv, int) {
        sums[0] += now.query.term(k, q.i, 0, totals[0]);
        sums[1] += now.key.term(k, kv.i, 0, totals[1]), sums[2] += now.value.term(k, kv.i, 0, totals[2]);
      });
#pragma unroll
      for (int side = 0; side < 3; side++) {
        if (has[side]) sums[side] = lane_sum(sums[side]);
        if (has[side] && c.lane == 0) scratch.partial[c.member() / 32][k % 2 * 3 + side] = sums[side];
      }
      c.sync();
#pragma unroll
      for (int n = 0; n < 3 * TEAM / 32; n++)
        if (has[n % 3]) totals[n % 3][k] += scratch.partial[n / 3][k % 2 * 3 + n % 3];
    }
    each([&](auto& now, At q, At kv, int d) {
      const Bits key = T::narrow(now.key.value(kv.i, 0, totals[1], nullptr));
      const Bits value = T::narrow(now.value.value(kv.i, 0, totals[2], nullptr));
      scratch.query[d] = now.query.value(q.i, 0, totals[0], nullptr);
      scratch.key[d] = T::widen(key), scratch.value[d] = T::widen(value);
      if (head % GROUP_HEADS == 0 && sequence.capacity) {
        store_relaxed(keys + position * SIZE + d, key);
        store_relaxed(values + position * SIZE + d, value);
      }
    });
    c.sync();
    // Group 0 counts the current position. Its score gives every group a finite top to start from.
#pragma unroll
    for (int j = 0; j < 8; j++) {
      query[j] = active ? scratch.query[dim + j] : 0;
      out[j] = active && group == 0 ? scratch.value[dim + j] : 0;
    }
    top = capped(score([&](int j) { return active ? scratch.key[dim + j] : 0; }));
    sum = group == 0;
  }

  DEVICE void merge_and_publish(int head) {
    float warp_top = top;
#pragma unroll
    for (int lanes = LANES; lanes < 32; lanes *= 2) warp_top = fmaxf(warp_top, shuffle_xor(warp_top, lanes));
    raise_top(warp_top);
    sum = lane_sum<LANES>(sum);
#pragma unroll
    for (int j = 0; j < 8; j++) out[j] = lane_sum<LANES>(out[j]);
    float* partial = scratch.partial[c.member() / 32];
#pragma unroll
    for (int j = 0; j < 8; j++)
      if (active && c.lane < LANES) partial[dim + j] = out[j];
    if (c.lane == 0) partial[SIZE] = top, partial[SIZE + 1] = sum;
    c.sync();
#pragma unroll
    for (int w = 0; w < TEAM / 32; w++) top = fmaxf(top, scratch.partial[w][SIZE]);
#pragma unroll
    for (int n = 0; n < divide_up(SIZE, TEAM); n++) {
      const int d = n * TEAM + c.member();
      if (d >= SIZE) break;
      float weighted = 0, total = 0;
#pragma unroll
      for (int w = 0; w < TEAM / 32; w++) {
        const float share = weight(scratch.partial[w][SIZE], top);
        weighted += share * scratch.partial[w][d], total += share * scratch.partial[w][SIZE + 1];
      }
      c.publish(Op::output(At{c.sequence(), head * SIZE + d}), divide(weighted, total), Op::tag(c));
    }
  }

  DEVICE void attend(int head, bool waits) {
    const u64 head_items = (u64)sequence.capacity * SIZE;
    Bits* keys = (Bits*)(sequence.cache + (u64)sequence.capacity * Op::CACHE_OFFSET);
    keys += (2 * c.layer * Op::KV_HEADS + head / GROUP_HEADS) * head_items;
    Bits* values = keys + Op::KV_HEADS * head_items;
    int first = Op::window(c) ? greater(0, position - Op::window(c) + 1) : 0;
    u32 cached_keys[LOADS][WORDS] = {}, cached_values[LOADS][WORDS] = {};
    load(cached_keys, keys, first), load(cached_values, values, first);
    prefetch(keys, values, first + LOADS * GROUPS, AHEAD * LOADS * GROUPS);
    take_current(head, keys, values, waits);
#pragma unroll 1
    for (; first < position; first += LOADS * GROUPS) {
      float scores[LOADS], new_top = top;
#pragma unroll
      for (int n = 0; n < LOADS; n++) scores[n] = score([&](int j) { return T::at(cached_keys[n], j); });
      load(cached_keys, keys, first + LOADS * GROUPS);
      prefetch(keys, values, first + (AHEAD + 1) * LOADS * GROUPS, LOADS * GROUPS);
      cap(scores);
#pragma unroll
      for (int n = 0; n < LOADS; n++) {
        if (n * GROUPS >= position - first - group) scores[n] = from_bits(0xff800000);
        new_top = fmaxf(new_top, scores[n]);
      }
      raise_top(new_top);
#pragma unroll
      for (int n = 0; n < LOADS; n++) {
        const float share = weight(scores[n], top);
        sum += share;
#pragma unroll
        for (int j = 0; j < 8; j++) out[j] += share * T::at(cached_values[n], j);
      }
      load(cached_values, values, first + LOADS * GROUPS);
    }
    merge_and_publish(head);
    c.sync();
  }
};

template <class Op> DEVICE void attention(Consumer& c, int start, int stop) {
#pragma unroll 1
  for (int head = start; head < stop; head++) c.find_self(), Attender<Op>(c).attend(head, head == start);
  Op::signal(c);
}
