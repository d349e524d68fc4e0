// Copies into the ring, of two kinds behind one interface. With BULK_COPIES one thread hands boxes to the copy
// engine. Without, a warp copies them in pieces of 16 bytes, to the same places, and counts itself on the same barrier.

constexpr int COPIERS = BULK_COPIES ? 1 : 32;

DEVICE bool is_copier() {
  if constexpr (BULK_COPIES) return elected();
  return true;
}
DEVICE bool all_copiers(bool vote) { return BULK_COPIES ? vote : warp_all(vote); }

// A slot's copies go between these two.
DEVICE void begin_copies(u64* barrier, u32 bytes) {
  if constexpr (BULK_COPIES) barrier_expect(barrier, bytes);
}
DEVICE void end_copies(u64* barrier) {
  if constexpr (!BULK_COPIES) barrier_arrive_after_pieces(barrier);
}

DEVICE void copy_run(u8* to, const u8* from, u32 bytes, u64* barrier, u64 policy) {
  if constexpr (BULK_COPIES) copy_bytes(to, from, bytes, barrier, policy);
  else
    for (u32 byte = thread_index() % 32 * 16; byte < bytes; byte += 32 * 16) copy_piece(to + byte, from + byte, true);
}

// A tensor of ITEM-byte numbers with SIDES sides, or 0 if it has no map. Without bulk copies its map is as TensorMap.plain writes it.
template <int ITEM, int SIDES> struct Source {
  const TensorMap* map;
  u32 where[4], sides[4];  // the address and the stride of z; then the sides, and the stride of y

  DEVICE Source(const TensorMap* map) : map(map) {
    if constexpr (!BULK_COPIES && SIDES > 0) load_constant4(where, map), load_constant4(sides, (const u32*)map + 4);
  }

  // A box of 128 bytes by ROWS by LAYERS, as its map says. Layers lie LAYER_BYTES apart. What is outside lands as zeros.
  template <int ROWS, int LAYERS = 1, int LAYER_BYTES = 0> DEVICE void copy(u8* to, int x, int y, int z, u64* barrier, u64 policy) const {
    if constexpr (BULK_COPIES && SIDES == 2) copy_strip(to, map, y, x, barrier, policy);
    else if constexpr (BULK_COPIES) copy_box(to, map, x, y, z, barrier, policy);
    else {
      const u32 lane = thread_index() % 32, byte = x * ITEM + lane % 8 * 16;
      const u64 layer = ((u64)where[1] << 32 | where[0]) + ((u64)where[3] << 32 | where[2]) * (u32)z + byte;
#pragma unroll
      for (int row = lane / 8, k = 0; k < ROWS / 4; row += 4, k++) {
        const u8* from = (const u8*)(layer + (u64)(u32)(y + row) * sides[3]);
        const int layers = (u32)(y + row) < sides[1] && byte < sides[0] * ITEM ? sides[2] - z : 0;
#pragma unroll
        for (int n = 0; n < LAYERS; n++)
          copy_piece(to + (n * ROWS + row) * STRIP_BYTES + (lane ^ row) % 8 * 16, from + n * LAYER_BYTES, n < layers);
      }
    }
  }
};
