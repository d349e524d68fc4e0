// The weights' number formats, and the elementwise functions of megac/ir/graph.py.

struct alignas(8) Pair { u32 word[2]; };
struct alignas(16) Quad { u32 word[4]; };

struct Plain {
  static constexpr int DEPTH = 1;  // rows that share a column's bits
  static constexpr bool NARROW_RANGE = false, LOSSLESS = false, ORDERED = false;
};

struct bfloat16 : Plain {
  typedef u16 Bits;
  static DEVICE float widen(u32 bits) { return from_bits(bits << 16); }
  static DEVICE float at(const u32* words, int j) { return from_bits(j % 2 ? words[j / 2] & 0xffff0000 : words[j / 2] << 16); }
  static DEVICE u32 pack(float low, float high) { return pack_bf16(low, high); }
  static DEVICE Bits narrow(float x) { return pack(x, 0); }
  static DEVICE void mma(float* sum, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) { mma_bf16(sum, a0, a1, a2, a3, b0, b1); }
};

struct float16 : Plain {
  typedef u16 Bits;
  static DEVICE float widen(u32 bits) { return from_f16(bits); }
  static DEVICE float at(const u32* words, int j) { return from_f16(words[j / 2] >> j % 2 * 16); }
  static DEVICE u32 pack(float low, float high) { return pack_f16(low, high); }
  static DEVICE Bits narrow(float x) { return pack(x, 0); }
  static DEVICE void mma(float* sum, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) { mma_f16(sum, a0, a1, a2, a3, b0, b1); }
  static constexpr bool NARROW_RANGE = true;
};

struct float32 : Plain {
  typedef u32 Bits;
  static DEVICE float widen(u32 bits) { return from_bits(bits); }
  static DEVICE float at(const u32* words, int j) { return from_bits(words[j]); }
  static DEVICE Bits narrow(float x) { return to_bits(x); }
};

DEVICE constexpr int lesser(int a, int b) { return a < b ? a : b; }
DEVICE constexpr int greater(int a, int b) { return a > b ? a : b; }
DEVICE constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }
DEVICE constexpr int power_of_two_above(int a) { return a <= 1 ? 1 : 2 * power_of_two_above((a + 1) / 2); }

// Sums over the lanes whose numbers differ only in the bits from FIRST up to, but without, LAST.
template <int FIRST = 1, int LAST = 32> DEVICE float lane_sum(float x) {
#pragma unroll
  for (int lanes = FIRST; lanes < LAST; lanes *= 2) x += shuffle_xor(x, lanes);
  return x;
}

DEVICE float f_add(float a, float b) { return a + b; }
DEVICE float f_sub(float a, float b) { return a - b; }
DEVICE float f_mul(float a, float b) { return a * b; }
DEVICE float f_div(float a, float b) { return divide(a, b); }
DEVICE float f_maximum(float a, float b) { return a > b || a != a ? a : b; }
DEVICE float f_minimum(float a, float b) { return a < b || a != a ? a : b; }
DEVICE float f_gt(float a, float b) { return a > b; }
DEVICE float f_eq(float a, float b) { return a == b; }
DEVICE float f_where(float condition, float a, float b) { return condition != 0 ? a : b; }
DEVICE float f_neg(float a) { return -a; }
DEVICE float f_abs(float a) { return fabsf(a); }
DEVICE float f_exp(float a) { return expf(a); }
DEVICE float f_log(float a) { return logf(a); }
DEVICE float f_expm1(float a) { return expm1f(a); }
DEVICE float f_log1p(float a) { return log1pf(a); }
DEVICE float f_sqrt(float a) { return square_root(a); }
DEVICE float f_rsqrt(float a) { return inverse_root(a); }
DEVICE float f_tanh(float a) { return tanhf(a); }
DEVICE float f_erf(float a) { return erff(a); }
