// Quantised weights, as megac/quantise/coded.py stores them. A byte is one column, of one row or with 4 bits of two.
// Codes become exact fp16 numbers in registers, and a group's scale is applied to its sum.

enum CodeKind { int8, int4_pairs, fp8, mxfp4 };

template <CodeKind KIND, int GROUP_COLUMNS, bool ZEROS, bool IN_ORDER> struct Coded : float16 {
  typedef u8 Bits;
  static constexpr int DEPTH = KIND == int4_pairs || KIND == mxfp4 ? 2 : 1, GROUP = GROUP_COLUMNS;  // 0 for a scale a row
  static constexpr int WORD_GROUPS = KIND == mxfp4 ? 4 : 1;  // whose scales share a word
  static constexpr bool ORDERED = IN_ORDER;

  static DEVICE float scale(u32 word, int group) {
    if constexpr (KIND == mxfp4) return from_bits(((word + 0x0e0e0e0e) >> group % 4 * 8 & 255) << 23);
    else return from_bits(ZEROS ? word & ~255u : word) * (KIND == fp8 ? 256 : 1);
  }

  // Turns bytes `byte` and `byte` + 2 of `four` into two fp16 numbers, each its code less the zero point. With 4 bits,
  // `nibble` chooses which of a byte's two rows is meant.
  //
  // OR-ing an integer code into the mantissa of fp16 1024.0 (0x6400) gives 1024 + code exactly, and one FMA with 1.0
  // (0x3c00) then subtracts 1024 + zero (0xe400 + zero). A high nibble arrives times 16, so its FMA multiplies by 1/16
  // (0x2c00) and subtracts 64 + zero (0xd400 + 16 * zero).
  //
  // An FP8 code's sign, exponent and mantissa are only shifted into fp16's fields. The exponents' biases are 7 and 15,
  // so the result is 1/256 of the number, which `scale` makes up for. So too for MXFP4, whose bias is 1: 2^-14.
  // Its fields are moved for all four bytes at once.
  static DEVICE u32 pair(u32 four, int byte, int nibble, u32 word) {
    const u32 codes = four >> 8 * byte, zero = ZEROS ? word & 255 : KIND == int8 ? 128 : 8;
    if constexpr (KIND == fp8) return masked_or(codes << 7, 0x3f803f80, codes << 8 & 0x80008000);
    else if constexpr (KIND == mxfp4) return pick_bits(nibble ? four : four << 4, nibble ? four >> 3 : four << 1, 0x80808080) << 8 * !byte & 0x8e008e00;
    else if (nibble) return fma_f16_pairs(masked_or(codes, 0x00f000f0, 0x64006400), 0x2c002c00, 0xd400d400 + zero * 0x00100010);
    else return fma_f16_pairs(masked_or(codes, KIND == int8 ? 0x00ff00ff : 0x000f000f, 0x64006400), 0x3c003c00, 0xe400e400 + zero * 0x00010001);
  }
};
