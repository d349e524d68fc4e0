// bf16 weights in 12 bits. megac/quantise/lossless.py draws a record: 128 columns of 8 rows.
// They are decoded to their own bits, so from there on they are multiplied as any bf16.

struct Lossless : bfloat16 {
  static constexpr bool LOSSLESS = true;
  static constexpr int PATCHES = 8, LOW_BYTES = 16, NIBBLES = LOW_BYTES + 1024;  // where they start in a record

  // A warp decodes one of a record's two strips. Lane 4r + q gets columns 2q and 2q + 1 of each 8 in row r.
  // A record that is not `present` may hold anything, so its patches are not followed.
  static DEVICE void decode(u32 (&pairs)[8], const u8* record, int strip, int lane, const u64* spilled, bool present = true) {
    const u32 own = 32 * strip + lane, bases = record[lane / 4] * 0x01010101u;
    const Quad low = ((const Quad*)(record + LOW_BYTES))[own];
    const Pair nibbles = ((const Pair*)(record + NIBBLES))[own];
    u64 patches = present ? *(const u64*)(record + PATCHES) : 0;
    u32 high[4];
#pragma unroll
    for (int j = 0; j < 4; j++) {
      const u32 word = nibbles.word[j / 2];
      high[j] = ((j % 2 ? word << 4 | word >> 28 : word) & 0x87878787) + bases;
    }
    // All lanes have the same patches. The votes tell the compiler so.
    if (RARELY(!warp_all(!patches))) {
      if (warp_all(patches >> 63)) load_constant4(high, (const Quad*)*spilled + 64 * (u64)(u32)patches + own);
      else {
        do {
          const u32 place = (u16)patches >> 4, flips = (patches & 15) << 3 << place % 4 * 8;
#pragma unroll
          for (int j = 0; j < 4; j++) high[j] ^= place / 4 == 4 * own + j ? flips : 0;
        } while (!warp_all(!(patches >>= 16)));
      }
    }
#pragma unroll
    for (int k = 0; k < 8; k++) pairs[k] = pick_bytes(low.word[k / 2], high[k / 2], k % 2 ? 0x7362 : 0x5140);
  }
};
