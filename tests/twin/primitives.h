// The host's twin of megac/codegen/templates/primitives.cuh.

#include "machine.h"

#define DEVICE inline
#define KERNEL(threads) static void
#define GRID_CONSTANT const
#define DEVICE_TABLE static const
#define RARELY(condition) (condition)

// As TwinExecutor.encode writes it.
struct TensorMap { u64 address, item_bytes, sides[3], strides[2], box[3], unused[6]; };

inline float from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 to_bits(float x) { return __builtin_bit_cast(u32, x); }

// Threads

inline int thread_index() { return twin::machine->current->thread; }
inline int block_index() { return twin::machine->current->sm % twin::machine->blocks; }
inline u8* shared_memory() { return twin::sm().shared; }
inline u8* held_shared_memory() { return shared_memory(); }
inline int warp_index() { return thread_index() / 32; }
inline bool warp_all(bool vote) {
  const auto votes = twin::exchange({vote});
  return std::all_of(votes, votes + 32, [](const u32* words) { return words[0]; });
}
inline void sync_block() { twin::meet(twin::sm().block, 0, twin::sm().fibers.size()); }
inline void sync_warp() { twin::exchange({}); }
template <int COUNT> inline bool sync_threads_any(bool vote) {
  twin::Meeting& meeting = twin::sm().named;
  meeting.any[meeting.round & 1] |= vote;
  return meeting.any[twin::meet(meeting, 0, COUNT)];
}
template <int COUNT> inline void sync_threads() { sync_threads_any<COUNT>(false); }
inline u32 shuffle_xor(u32 x, int lanes) { return twin::exchange({x})[thread_index() % 32 ^ lanes][0]; }
inline float shuffle_xor(float x, int lanes) { return from_bits(shuffle_xor(to_bits(x), lanes)); }
inline float shuffle(float x, int lane) { return from_bits(twin::exchange({to_bits(x)})[lane][0]); }
inline u32 warp_max(u32 x) {
  const auto all = twin::exchange({x});
  for (int lane = 0; lane < 32; lane++) x = std::max(x, all[lane][0]);
  return x;
}
inline u32 warp_min(u32 x) { return ~warp_max(~x); }
inline u32 nanoseconds() { return twin::machine->now * twin::TICK_NS; }

// Global memory

template <class Word> inline Word load_relaxed(const Word* p) {
  twin::yield();
  Word word;
  twin::load(&word, p, sizeof word);
  return word;
}
inline void load_relaxed4(u32* to, const u32* p) { twin::yield(), twin::load(to, p, 16); }
inline u32 load_acquire(const u32* p) { return load_relaxed(p); }
inline void store_relaxed(u32* p, u32 word) { twin::store(p, word, 4); }
inline void store_relaxed(u16* p, u16 half) { twin::store(p, half, 2); }
inline void store_relaxed(u64* p, u64 word) { twin::store(p, word, 8); }
inline void store_relaxed4(u32* p, const u32* words) {
  twin::check_global(p, 16, 16);
  for (int j = 0; j < 4; j++) store_relaxed(p + j, words[j]);
}
inline void increment_relaxed(u32* p) { twin::check_global(p, 4, 4), twin::later(twin::latency(), [p] { ++*p; }); }
inline void increment_release(u32* p) { twin::land_all(twin::sm()), increment_relaxed(p); }
inline void store_to_host(u32* p, u32 word) { twin::store(p, word, 4); }
template <class Word> inline Word load_from_host(const Word* p) { return load_relaxed(p); }
inline void store_to_rank(u64* p, u64 word) { twin::store(p, word, 8, true); }
inline u64 load_from_rank(const u64* p) {
  u64 word;
  return twin::yield(), twin::load(&word, p, 8, true), word;
}
inline void set_bits(u32* p, u32 bits) { twin::check_global(p, 4, 4), *p |= bits; }
inline void raise_to(u64* p, u64 x) { twin::check_global(p, 8, 8), *p = std::max(*p, x); }

template <class Word> inline u32 load_constant(const Word* p) { return twin::check_global(p, sizeof *p, sizeof *p), *p; }
inline void load_constant2(u32* to, const void* p) { twin::check_global(p, 8, 8), memcpy(to, p, 8); }
inline void load_constant4(u32* to, const void* p) { twin::check_global(p, 16, 16), memcpy(to, p, 16); }

// Shared memory

namespace twin {

struct Barrier {
  int bytes;
  u32 arrivals : 15, pending : 15, phase : 1;
};

inline void complete(Sm& on, Barrier* barrier, int arrivals, int bytes) {
  barrier->pending -= arrivals, barrier->bytes -= bytes;
  if (!barrier->pending && !barrier->bytes) barrier->pending = barrier->arrivals, barrier->phase ^= 1, wake(on, barrier);
}

// A copy reads at any time until it lands, and its box is garbage until then. It lands with the 128-byte swizzle, and zeros past the tensor's sides.
inline void copy(void* to, const TensorMap* map, u64 x, u64 y, u64 z, u64* barrier) {
  Sm& own = sm();
  check_global(map, sizeof *map, 64);
  check_global((void*)map->address, (map->sides[1] - 1) * map->strides[0] + (map->sides[2] - 1) * map->strides[1] + map->sides[0] * map->item_bytes, 16);
  const u64 lines = map->box[1] * map->box[2];
  require(map->box[0] * map->item_bytes == 128 && (u64)to % 1024 == 0, "a copy that the swizzle does not fit");
  require((u8*)to >= own.shared && (u8*)to + 128 * lines <= own.shared + machine->shared_bytes, "a copy outside shared memory");
  memset(to, 0xff, 128 * lines);
  own.copies++;
  const auto box = std::make_shared<std::vector<u8>>(128 * lines);
  const auto read = [=] {
    for (u64 line = 0; line < lines; line++) {
      const u64 row = y + line % map->box[1], strip = z + line / map->box[1];
      for (u64 byte = 0; byte < 128; byte += 16) {
        u8* piece = box->data() + 128 * line + (byte ^ line % 8 * 16);
        const u64 along = x * map->item_bytes + byte;
        if (row >= map->sides[1] || strip >= map->sides[2] || along >= map->sides[0] * map->item_bytes) memset(piece, 0, 16);
        else memcpy(piece, (u8*)map->address + row * map->strides[0] + strip * map->strides[1] + along, 16);
      }
    }
  };
  const bool at_once = below(2);
  if (at_once) read();
  later(latency(), [=, &own] {
    if (!at_once) read();
    memcpy(to, box->data(), box->size());
    own.copies--;
    complete(own, (Barrier*)barrier, 0, 128 * lines);
  });
}

}  // namespace twin

inline u32 load_flag(const u32* flag) { return twin::yield(), *flag; }
inline void store_flag(u32* flag, u32 word) { *flag = word; }
template <bool TRANSPOSED> inline void load_squares(u32* to, const void* row) {
  twin::require((u64)row % 16 == 0, "a misaligned row of a square");
  const u32* own = (const u32*)row;
  const auto rows = twin::exchange({own[0], own[1], own[2], own[3]});
  const int r = thread_index() % 32 / 4, q = thread_index() % 4;
  for (int s = 0; s < 4; s++) {
    const auto item = [&](int y, int x) { return rows[8 * s + y][x / 2] >> x % 2 * 16 & 0xffff; };
    to[s] = TRANSPOSED ? item(2 * q, r) | item(2 * q + 1, r) << 16 : rows[8 * s + r][q];
  }
}
inline int count_ones(u64 bits) { return __builtin_popcountll(bits); }
inline u32 add_shared(u32* p, u32 x) { return twin::yield(), (*p += x) - x; }
inline void barrier_init(u64* barrier, u32 arrivals) { *(twin::Barrier*)barrier = {0, arrivals, arrivals, 0}; }
inline void barrier_discard(u64* barrier) { *barrier = ~0ull; }
inline void barrier_arrive(u64* barrier) { twin::complete(twin::sm(), (twin::Barrier*)barrier, 1, 0); }
inline void barrier_expect(u64* barrier, u32 bytes) { twin::complete(twin::sm(), (twin::Barrier*)barrier, 1, -bytes); }
inline bool barrier_passed(u64* barrier, u32 parity) {
  if (((twin::Barrier*)barrier)->phase == parity) twin::sleep_on(barrier, twin::machine->now + 500);
  return ((twin::Barrier*)barrier)->phase != parity;
}
inline u64 evict_first_policy() { return 0; }
inline u64 evict_normal_policy() { return 0; }
inline bool elected() { return thread_index() % 32 == 0; }
inline void fence_copies() {}
inline void fence_shared_copies() {}
inline void pause() {}
inline void rest() { twin::sleep_on(twin::machine, twin::machine->now + 200); }
inline void acquire_map(const TensorMap* map) { twin::check_global(map, sizeof *map, 64); }
inline void copy_box(void* to, const TensorMap* map, int x, int y, int z, u64* barrier, u64) { twin::copy(to, map, x, y, z, barrier); }
inline void copy_strip(void* to, const TensorMap* map, int row, int column, u64* barrier, u64) { twin::copy(to, map, column, row, 0, barrier); }
inline void copy_bytes(void* to, const void* from, u32 bytes, u64* barrier, u64) {
  twin::Sm& own = twin::sm();
  twin::check_global(from, bytes, 16), twin::check_shared(to, bytes);
  twin::require(bytes % 16 == 0, "a bulk copy of part of a piece");
  memset(to, 0xff, bytes), own.copies++;
  twin::later(twin::latency(), [=, &own] { memcpy(to, from, bytes), own.copies--, twin::complete(own, (twin::Barrier*)barrier, 0, bytes); });
}

inline void prefetch_bytes(const void* from, u32 bytes) { twin::check_global(from, bytes, 16); }

// A thread's pieces are read at once, and land together, some time after it has asked for an arrival.
inline void copy_piece(void* to, const void* from, bool exists) {
  twin::Piece piece = {to, {}};
  twin::check_shared(to, 16);
  if (exists) twin::check_global(from, 16, 16), memcpy(piece.bytes, from, 16);
  memset(to, 0xff, 16), twin::sm().copies++;
  twin::machine->current->pieces.push_back(piece);
}
inline void barrier_arrive_after_pieces(u64* barrier) {
  twin::later(twin::latency(), [barrier, &own = twin::sm(), pieces = std::exchange(twin::machine->current->pieces, {})] {
    for (const twin::Piece& piece : pieces) memcpy(piece.to, piece.bytes, 16), own.copies--;
    twin::complete(own, (twin::Barrier*)barrier, 1, 0);
  });
}

// Arithmetic

inline float from_bf16(u32 bits) { return from_bits(bits << 16); }
inline float from_f16(u32 bits) {
  const u32 exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY) : exponent ? from_bits((exponent + 112) << 23 | fraction << 13) : fraction * 0x1p-24f;
  return bits & 0x8000 ? -size : size;
}
inline u32 to_bf16(float x) { return x != x ? 0x7fff : (to_bits(x) + 0x7fff + (to_bits(x) >> 16 & 1)) >> 16; }
inline u32 to_f16(float x) {
  const u32 sign = to_bits(x) >> 16 & 0x8000, bits = to_bits(fabsf(x));
  if (x != x) return 0x7fff;
  if (fabsf(x) < 0x1p-14f) return sign | (u32)nearbyintf(fabsf(x) * 0x1p24f);
  return sign | std::min(0x7c00u, (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
}
inline u32 pack_bf16(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
inline u32 pack_f16(float low, float high) { return to_f16(low) | to_f16(high) << 16; }
inline u32 masked_or(u32 x, u32 mask, u32 others) { return (x & mask) | others; }
inline u32 shift_out(u32 x, u32 places) { return places < 32 ? x << places : 0; }
inline u32 pick_bits(u32 where_set, u32 where_clear, u32 mask) { return (where_set & mask) | (where_clear & ~mask); }
inline u32 pick_bytes(u32 low, u32 high, u32 which) {
  u32 picked = 0;
  for (int k = 0; k < 4; k++) picked |= (((u64)high << 32 | low) >> (which >> 4 * k & 7) * 8 & 255) << 8 * k;
  return picked;
}
inline u32 fma_f16_pairs(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) { return fmaf(from_f16(a >> shift), from_f16(b >> shift), from_f16(c >> shift)); };
  return pack_f16(half(0), half(16));
}
inline float divide(float a, float b) { return a / b; }
inline float square_root(float a) { return sqrtf(a); }
inline float inverse_root(float a) { return 1 / sqrtf(a); }
inline float power_of_two(float a) { return exp2f(a); }

// In mma.m16n8k16, lane 4g + t holds rows g and g + 8 of A, column g of B, and columns 2t and 2t + 1 of the sum.
template <float widen(u32)> inline void mma(float* sum, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  const auto lanes = twin::exchange({a0, a1, a2, a3, b0, b1});
  const int g = thread_index() % 32 / 4, t = thread_index() % 4;
  for (int k = 0; k < 4; k++) {
    double exact = sum[k];
    for (int quarter = 0; quarter < 4; quarter++) {
      for (int half = 0; half < 2; half++) {
        const u32 a = lanes[4 * g + quarter][2 * half + k / 2], b = lanes[4 * (2 * t + k % 2) + quarter][4 + half];
        exact += (double)widen(a & 0xffff) * widen(b & 0xffff) + (double)widen(a >> 16) * widen(b >> 16);
      }
    }
    sum[k] = exact;
  }
}
inline void mma_bf16(float* sum, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) { mma<from_bf16>(sum, a0, a1, a2, a3, b0, b1); }
inline void mma_f16(float* sum, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) { mma<from_f16>(sum, a0, a1, a2, a3, b0, b1); }
