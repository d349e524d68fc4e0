// Two plain ways to read `pieces` pieces of 16 KB, going round a buffer of `buffer_pieces`, and do nothing with them.

constexpr int PIECE_BYTES = 16384, MOST_IN_FLIGHT = 8;

extern "C" __global__ void __launch_bounds__(256) read_by_loads(const u8* buffer, u32 buffer_pieces, u32 pieces, u32* sink) {
  u32 mixed = 0;
  for (u32 piece = blockIdx.x; piece < pieces; piece += gridDim.x) {
    u32 words[4][4];
    const u8* from = buffer + (u64)(piece % buffer_pieces) * PIECE_BYTES + 16 * threadIdx.x;
#pragma unroll
    for (int n = 0; n < 4; n++) load_constant4(words[n], from + n * PIECE_BYTES / 4);
#pragma unroll
    for (int n = 0; n < 4; n++) mixed ^= words[n][0] ^ words[n][1] ^ words[n][2] ^ words[n][3];
  }
  if (mixed == 0x9e3779b9) *sink = mixed;  // keeps the loads alive
}

#if BULK_COPIES
extern "C" __global__ void __launch_bounds__(1) read_by_copies(const u8* buffer, u32 buffer_pieces, u32 pieces, u32 in_flight) {
  __shared__ u64 landed[MOST_IN_FLIGHT];
  for (int slot = 0; slot < in_flight; slot++) barrier_init(&landed[slot], 1);
  const u64 policy = evict_first_policy();
  u32 slot = 0, lap = 0;
  for (u32 piece = blockIdx.x; piece < pieces + in_flight * gridDim.x; piece += gridDim.x) {
    while (!barrier_passed(&landed[slot], lap ^ 1)) {}
    if (piece < pieces) {
      barrier_expect(&landed[slot], PIECE_BYTES);
      const u8* from = buffer + (u64)(piece % buffer_pieces) * PIECE_BYTES;
      copy_bytes(shared_memory() + slot * PIECE_BYTES, from, PIECE_BYTES, &landed[slot], policy);
    }
    if (++slot == in_flight) slot = 0, lap ^= 1;
  }
}
#endif
