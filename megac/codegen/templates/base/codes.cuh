// Quantised weights, as megac/quantise/coded.py stores them. A byte is one column, of one row or in int4 of two.
// Codes become exact fp16 numbers in registers, and a group's scale is applied to its sum.

enum CodeKind { int8, int4_pairs, fp8 };

template <CodeKind KIND, int GROUP_COLUMNS, bool ZEROS> struct Coded : float16 {
  typedef u8 Bits;
  static constexpr int DEPTH = KIND == int4_pairs ? 2 : 1, GROUP = GROUP_COLUMNS;  // 0 for a scale a row

  static DEVICE float scale(u32 word) { return from_bits(ZEROS ? word & ~255u : word) * (KIND == fp8 ? 256 : 1); }

  // Bytes 0 and 2 of `codes`, in the row of this nibble. Under the exponent of 1024 a code counts in ones,
  // or in a high nibble in sixteens.
  static DEVICE u32 pair(u32 codes, int nibble, u32 word) {
    const u32 zero = ZEROS ? word & 255 : KIND == int8 ? 128 : 8;
    if constexpr (KIND == fp8) return masked_or(codes << 7, 0x3f803f80, codes << 8 & 0x80008000);  // 1 / 256 of the number
    else if (nibble) return fma_f16_pairs(masked_or(codes, 0x00f000f0, 0x64006400), 0x2c002c00, 0xd400d400 + zero * 0x00100010);
    else return fma_f16_pairs(masked_or(codes, KIND == int8 ? 0x00ff00ff : 0x000f000f, 0x64006400), 0x3c003c00, 0xe400e400 + zero * 0x00010001);
  }
};
