// Attention for a range of query heads, one after another.
//
// A group of lanes shares a position, eight dimensions to a lane, and keeps a running softmax over
// its positions. The first batch of cached keys and values is loaded before the wait for the query.

template <class Op> struct Attender {
  typedef typename Op::Cached T;
  typedef typename T::Bits Bits;
  static constexpr int SIZE = Op::HEAD_SIZE, LANES = power_of_two_above(SIZE / 8), GROUPS = CONSUMERS / LANES;
  static constexpr int WORDS = 2 * sizeof(Bits), BATCH = 32 / WORDS, GROUP_HEADS = Op::HEADS / Op::KV_HEADS;
  static constexpr float LOG2_E = 1.4426950408889634f;

  struct Scratch {
    alignas(16) float query[SIZE + 4], key[SIZE + 4], value[SIZE + 4], partial[WARPS][SIZE + 4];
  };
  static_assert(sizeof(Scratch) <= STAGING_BYTES, "the schedule counted too little room for attention");

  Consumer& c;
  Scratch& scratch = *(Scratch*)c.shared.staging;
  const int group = c.thread / LANES, dim = c.thread % LANES * 8;
  const bool active = 8 * LANES == SIZE || dim < SIZE;
  float query[8], out[8], top, sum;

  DEVICE Attender(Consumer& c) : c(c) {}

  DEVICE void load(u32 (&rows)[BATCH][WORDS], const Bits* from, int first) const {
#pragma unroll
    for (int n = 0; n < BATCH; n++) {
      const int position = first + n * GROUPS + group;
#pragma unroll
      for (int w = 0; w < WORDS; w += 4) {
        rows[n][w] = rows[n][w + 1] = rows[n][w + 2] = rows[n][w + 3] = 0;
        if (active && position < c.step) load_relaxed4(rows[n] + w, (const u32*)(from + position * SIZE + dim) + w);
      }
    }
  }

  template <class Key> DEVICE float score(Key key) const {
    float dot = 0;
#pragma unroll
    for (int j = 0; j < 8; j++) dot += query[j] * key(j);
    dot = lane_sum<1, LANES>(dot) * Op::SCALE;
    return Op::SOFTCAP > 0 ? Op::SOFTCAP * tanhf(divide(dot, Op::SOFTCAP)) : dot;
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
    const int q = head * SIZE + c.thread, kv = head / GROUP_HEADS * SIZE + c.thread;
    typename Op::Query new_query;
    typename Op::Key new_key;
    typename Op::Value new_value;
    if (c.thread < SIZE) new_query.prefetch(c, q), new_key.prefetch(c, kv), new_value.prefetch(c, kv);
    if (waits) Op::wait(c);
    if (c.thread < SIZE) {
      new_query.fetch(c, q), new_key.fetch(c, kv), new_value.fetch(c, kv);
      c.until(TAGS, 0, [&] { return refresh(c, new_query, q) & refresh(c, new_key, kv) & refresh(c, new_value, kv); });
      const Bits key = T::narrow(new_key.value(kv, 0, nullptr, nullptr));
      const Bits value = T::narrow(new_value.value(kv, 0, nullptr, nullptr));
      scratch.query[c.thread] = new_query.value(q, 0, nullptr, nullptr);
      scratch.key[c.thread] = T::widen(key), scratch.value[c.thread] = T::widen(value);
      if (head % GROUP_HEADS == 0) {
        store_relaxed(keys + c.step * SIZE + c.thread, key);
        store_relaxed(values + c.step * SIZE + c.thread, value);
      }
    }
    c.sync();
    // Group 0 counts the current position. Its score gives every group a finite top to start from.
#pragma unroll
    for (int j = 0; j < 8; j++) {
      query[j] = active ? scratch.query[dim + j] : 0;
      out[j] = active && group == 0 ? scratch.value[dim + j] : 0;
    }
    top = score([&](int j) { return active ? scratch.key[dim + j] : 0; });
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
    float* partial = scratch.partial[c.warp];
#pragma unroll
    for (int j = 0; j < 8; j++)
      if (active && c.lane < LANES) partial[dim + j] = out[j];
    if (c.lane == 0) partial[SIZE] = top, partial[SIZE + 1] = sum;
    c.sync();
    if (c.thread >= SIZE) return;
    float weighted = 0, total = 0;
#pragma unroll
    for (int w = 0; w < WARPS; w++) top = fmaxf(top, scratch.partial[w][SIZE]);
#pragma unroll
    for (int w = 0; w < WARPS; w++) {
      const float share = weight(scratch.partial[w][SIZE], top);
      weighted += share * scratch.partial[w][c.thread], total += share * scratch.partial[w][SIZE + 1];
    }
    c.publish(Op::OUTPUT + head * SIZE + c.thread, divide(weighted, total), Op::tag(c));
  }

  DEVICE void attend(int head, bool waits) {
    constexpr u64 HEAD_ITEMS = (u64)Op::POSITIONS * SIZE;
    Bits* keys = c.template address<T>(Op::CACHE) + (2 * c.layer * Op::KV_HEADS + head / GROUP_HEADS) * HEAD_ITEMS;
    Bits* values = keys + Op::KV_HEADS * HEAD_ITEMS;
    int first = Op::WINDOW ? greater(0, c.step - Op::WINDOW + 1) : 0;
    u32 cached_keys[BATCH][WORDS], cached_values[BATCH][WORDS];
    load(cached_keys, keys, first), load(cached_values, values, first);
    take_current(head, keys, values, waits);
#pragma unroll 1
    for (; first < c.step; first += BATCH * GROUPS) {
      const bool more = first + BATCH * GROUPS < c.step;
      float scores[BATCH], new_top = top;
#pragma unroll
      for (int n = 0; n < BATCH; n++) {
        const float real = score([&](int j) { return T::at(cached_keys[n], j); });
        scores[n] = first + n * GROUPS + group < c.step ? real : from_bits(0xff800000);
        new_top = fmaxf(new_top, scores[n]);
      }
      if (more) load(cached_keys, keys, first + BATCH * GROUPS);
      raise_top(new_top);
#pragma unroll
      for (int n = 0; n < BATCH; n++) {
        const float share = weight(scores[n], top);
        sum += share;
#pragma unroll
        for (int j = 0; j < 8; j++) out[j] += share * T::at(cached_values[n], j);
      }
      if (more) load(cached_values, values, first + BATCH * GROUPS);
    }
    merge_and_publish(head);
    c.sync();
  }
};

template <class Op> DEVICE void attention(Consumer& c, int start, int stop) {
#pragma unroll 1
  for (int head = start; head < stop; head++) Attender<Op>(c).attend(head, head == start);
  Op::signal(c);
}
