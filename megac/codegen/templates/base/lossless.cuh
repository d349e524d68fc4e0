// bf16 weights in 12 bits. megac/quantise/lossless.py draws a record: 128 columns of 8 rows.
// They are decoded to their own bits, so from there on they are multiplied as any bf16.

struct Lossless : bfloat16 {
  static constexpr bool LOSSLESS = true;
  static constexpr int PATCHES = 8, LOW_BYTES = 16, NIBBLES = LOW_BYTES + 1024;  // where they start in a record

  // A warp decodes the same strip of UNITS records, which lie `stride` bytes apart. Lane 4r + q gets columns 2q and
  // 2q + 1 of each 8 in row r. `spills(unit)` is its matrix's spilled lines; or 0 if that record may hold anything.
  template <int UNITS, class Spills> static DEVICE void decode(u32 (&pairs)[UNITS][8], const u8* record, int stride, int strip, int lane, Spills spills) {
    const u32 own = 32 * strip + lane;
    Quad low[UNITS];
    u32 high[UNITS][4];
    u64 patches[UNITS], any = 0;
#pragma unroll
    for (int unit = 0; unit < UNITS; unit++, record += stride) {
      any |= patches[unit] = *(const u64*)(record + PATCHES);
      const u32 bases = record[lane / 4] * 0x01010101u;
      const Pair nibbles = ((const Pair*)(record + NIBBLES))[own];
      low[unit] = ((const Quad*)(record + LOW_BYTES))[own];
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const u32 word = nibbles.word[j / 2];
        high[unit][j] = ((j % 2 ? word << 4 | word >> 28 : word) & 0x87878787) + bases;
      }
    }
    if (RARELY(!warp_all(!any))) patch(high, patches, any, own, spills);
#pragma unroll
    for (int k = 0; k < 8 * UNITS; k++) pairs[k / 8][k % 8] = pick_bytes(low[k / 8].word[k % 8 / 2], high[k / 8][k % 8 / 2], k % 2 ? 0x7362 : 0x5140);
  }

  // All lanes have the same patches. The votes tell the compiler so.
  template <int UNITS, class Spills> static DEVICE void patch(u32 (&high)[UNITS][4], u64 (&patches)[UNITS], u64 any, u32 own, Spills spills) {
    if (RARELY(warp_all(any >> 63))) {
#pragma unroll
      for (int unit = 0; unit < UNITS; unit++) {
        if (!warp_all(patches[unit] >> 63)) continue;
        u32 flips[4] = {};
        if (const u64 lines = spills(unit)) load_constant4(flips, (const Quad*)lines + 64 * (u64)(u32)patches[unit] + own);
#pragma unroll
        for (int j = 0; j < 4; j++) high[unit][j] ^= flips[j];
        patches[unit] = 0;
      }
    }
#pragma unroll 1
    do {
      any = 0;
#pragma unroll
      for (int unit = 0; unit < UNITS; unit++) {
        const u32 bit = ((u16)patches[unit] >> 4) * 8 + 3 - 128 * own;  // of this lane's high bytes, if it is below 128
#pragma unroll
        for (int j = 0; j < 4; j++) high[unit][j] ^= shift_out(patches[unit] & 15, bit - 32 * j);
        any |= patches[unit] >>= 16;
      }
    } while (!warp_all(!any));
  }
};
