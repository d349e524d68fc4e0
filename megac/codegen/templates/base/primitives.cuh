// Every PTX instruction and CUDA intrinsic that the kernel uses, each behind a name.

#define DEVICE __device__ __forceinline__
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)
#define GRID_CONSTANT const __grid_constant__
#define DEVICE_TABLE __device__ const
#ifndef BULK_COPIES
#define BULK_COPIES (__CUDA_ARCH__ >= 900)
#endif
// NVRTC 12.6 rejects the second for sm_90, and the first is a slow call on sm_120.
#if __CUDA_ARCH__ < 1200
#define OWN_SHARED ".shared::cluster"
#else
#define OWN_SHARED ".shared::cta"
#endif
#define RARELY(condition) __builtin_expect(condition, 0)

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;

struct __align__(64) TensorMap { u8 opaque[128]; };

// Threads

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE u8* shared_memory() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return dynamic_shared;
}
// The same, in a register. Otherwise each use reads a special register again.
DEVICE u8* held_shared_memory() {
  return (u8*)__cvta_shared_to_generic(__shfl_sync(~0u, (u32)__cvta_generic_to_shared(shared_memory()), 0));
}
// The compiler knows a shuffle's or a vote's result to be the same in all lanes, and makes cheaper branches on it.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
DEVICE bool warp_all(bool vote) { return __all_sync(~0u, vote); }
DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }
template <int COUNT> DEVICE void sync_threads() { asm volatile("bar.sync 1, %0;" ::"n"(COUNT) : "memory"); }
template <int COUNT> DEVICE bool sync_threads_any(bool vote) {
  u32 any;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, 1, %2, p; selp.u32 %0, 1, 0, p;}"
               : "=r"(any) : "r"((u32)vote), "n"(COUNT) : "memory");
  return any;
}
DEVICE float shuffle_xor(float x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }
DEVICE u32 shuffle_xor(u32 x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }
DEVICE float shuffle(float x, int lane) { return __shfl_sync(~0u, x, lane); }
DEVICE u32 warp_max(u32 x) { return __reduce_max_sync(~0u, x); }
DEVICE u32 warp_min(u32 x) { return __reduce_min_sync(~0u, x); }
DEVICE u32 nanoseconds() {
  u32 now;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(now));
  return now;
}

// Global memory that other SMs write. A vector access counts as separate words.

DEVICE u32 load_relaxed(const u16* p) {
  u32 half;
  asm volatile("ld.relaxed.gpu.global.u16 %0, [%1];" : "=r"(half) : "l"(p) : "memory");
  return half;
}
DEVICE u32 load_relaxed(const u32* p) {
  u32 word;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(p) : "memory");
  return word;
}
DEVICE u64 load_relaxed(const u64* p) {
  u64 word;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(p) : "memory");
  return word;
}
DEVICE void load_relaxed4(u32* to, const u32* p) {
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(p) : "memory");
}
DEVICE u32 load_acquire(const u32* p) {
  u32 word;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(p) : "memory");
  return word;
}
DEVICE void store_relaxed(u32* p, u32 word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(p), "r"(word) : "memory");
}
DEVICE void store_relaxed(u16* p, u16 half) {
  asm volatile("st.relaxed.gpu.global.u16 [%0], %1;" ::"l"(p), "h"(half) : "memory");
}
DEVICE void store_relaxed(u64* p, u64 word) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(p), "l"(word) : "memory");
}
DEVICE void store_relaxed4(u32* p, const u32* words) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(p), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}
// An `add` would first be summed over the warp. No counter reaches the limit at which these wrap.
DEVICE void increment_relaxed(u32* p) { asm volatile("red.relaxed.gpu.global.inc.u32 [%0], 0x7fffffff;" ::"l"(p) : "memory"); }
DEVICE void increment_release(u32* p) { asm volatile("red.release.gpu.global.inc.u32 [%0], 0x7fffffff;" ::"l"(p) : "memory"); }
DEVICE void store_to_host(u32* p, u32 word) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(p), "r"(word) : "memory");
}
DEVICE u32 load_from_host(const u32* p) {
  u32 word;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(word) : "l"(p) : "memory");
  return word;
}
DEVICE u64 load_from_host(const u64* p) {
  u64 word;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(p) : "memory");
  return word;
}
// Between GPUs. The validator certifies no other scope for an exchange.
DEVICE void store_to_rank(u64* p, u64 word) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(p), "l"(word) : "memory");
}
DEVICE u64 load_from_rank(const u64* p) { return load_from_host(p); }
DEVICE void set_bits(u32* p, u32 bits) { asm volatile("red.relaxed.gpu.global.or.b32 [%0], %1;" ::"l"(p), "r"(bits) : "memory"); }
DEVICE void raise_to(u64* p, u64 x) { asm volatile("red.relaxed.gpu.global.max.u64 [%0], %1;" ::"l"(p), "l"(x) : "memory"); }

// Global memory that nothing writes during a launch. Volatile, so that a load stays ahead of the wait that hides it.

DEVICE u32 load_constant(const u16* p) {
  u32 half;
  asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(half) : "l"(p));
  return half;
}
DEVICE u32 load_constant(const u32* p) {
  u32 word;
  asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(word) : "l"(p));
  return word;
}
DEVICE void load_constant2(u32* to, const void* p) {
  asm volatile("ld.global.nc.v2.u32 {%0,%1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(p));
}
DEVICE void load_constant4(u32* to, const void* p) {
  asm volatile("ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(p));
}

// Shared memory: a flag, sums, barriers, and the copies that complete on them

DEVICE u32 shared_address(const void* p) { return (u32)__cvta_generic_to_shared(p); }
DEVICE u32 load_flag(const u32* flag) {
  u32 word;
  asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(word) : "r"(shared_address(flag)) : "memory");
  return word;
}
DEVICE void store_flag(u32* flag, u32 word) {
  asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(shared_address(flag)), "r"(word) : "memory");
}
// Four 8 by 8 squares of 16-bit numbers. Lane 8s + r names row r of square s. Lane 4r + q gets columns 2q and 2q + 1 of row r.
template <bool TRANSPOSED> DEVICE void load_squares(u32* to, const void* row) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
}
DEVICE u32 add_shared(u32* p, u32 x) { return atomicAdd(p, x); }
DEVICE void barrier_init(u64* barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
  if constexpr (BULK_COPIES) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
// Before its memory is used for anything else.
DEVICE void barrier_discard(u64* barrier) { asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory"); }
DEVICE void barrier_arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}
DEVICE void barrier_expect(u64* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}
DEVICE bool barrier_passed(u64* barrier, u32 parity) {
  u32 passed;
  if constexpr (BULK_COPIES)
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(passed) : "r"(shared_address(barrier)), "r"(parity) : "memory");
  else
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(passed) : "r"(shared_address(barrier)), "r"(parity) : "memory");
  return passed;
}
// Goes between two tests of a barrier where those do not block, to leave the scheduler to other warps. Call it after
// the warp's vote: if only some lanes slept, the compiler would check for divergence all through the kernel.
DEVICE void pause() {
  if constexpr (!BULK_COPIES) asm volatile("nanosleep.u32 20;");
}
DEVICE void rest() { asm volatile("nanosleep.u32 1000;" ::: "memory"); }
DEVICE u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}
DEVICE u64 evict_normal_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}
// 16 bytes, or zeros in their place. It takes no cache policy: with one, NVRTC 13.0 emits a descriptor that is never set.
DEVICE void copy_piece(void* to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(exists ? 16 : 0) : "memory");
}
DEVICE void barrier_arrive_after_pieces(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Bulk copies, from sm_90 on

// One lane of a whole warp. The compiler knows that it is alone, and puts no loop over the lanes around each copy.
DEVICE bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}
// Lets this thread's later copies see the ordinary stores that it has acquired.
DEVICE void fence_copies() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
// Orders this thread's accesses to shared memory before later copies into it.
DEVICE void fence_shared_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// The host may have rewritten the map since the last launch.
DEVICE void acquire_map(const TensorMap* map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
}
// What lies outside the tensor, on any side, lands as zeros.
DEVICE void copy_box(void* to, const TensorMap* map, int x, int y, int z, u64* barrier, u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d" OWN_SHARED ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4}], [%5], %6;"
               ::"r"(shared_address(to)), "l"(map), "r"(x), "r"(y), "r"(z), "r"(shared_address(barrier)), "l"(policy) : "memory");
}
DEVICE void copy_strip(void* to, const TensorMap* map, int row, int column, u64* barrier, u64 policy) {
  asm volatile("cp.async.bulk.tensor.2d" OWN_SHARED ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3}], [%4], %5;"
               ::"r"(shared_address(to)), "l"(map), "r"(column), "r"(row), "r"(shared_address(barrier)), "l"(policy) : "memory");
}
DEVICE void copy_bytes(void* to, const void* from, u32 bytes, u64* barrier, u64 policy) {
  asm volatile("cp.async.bulk" OWN_SHARED ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(policy) : "memory");
}
DEVICE void prefetch_bytes(const void* from, u32 bytes) { asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory"); }

// Arithmetic

DEVICE float from_bits(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 to_bits(float x) { return __float_as_uint(x); }
DEVICE int count_ones(u64 bits) { return __popcll(bits); }
DEVICE float from_f16(u32 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((u16)bits));
  return x;
}
DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
DEVICE u32 pack_f16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
DEVICE u32 masked_or(u32 x, u32 mask, u32 others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(others));
  return x;
}
// From 32 places on it gives 0.
DEVICE u32 shift_out(u32 x, u32 places) { return __funnelshift_lc(0, x, places); }
DEVICE u32 pick_bits(u32 where_set, u32 where_clear, u32 mask) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(where_set) : "r"(where_clear), "r"(mask));
  return where_set;
}
// Each nibble of `which` names one of the eight bytes, those of `low` first.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 which) { return __byte_perm(low, high, which); }
DEVICE u32 fma_f16_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
// These four are within two units in the last place, and none calls a slow path.
DEVICE float divide(float a, float b) {
  float x;
  asm("div.full.f32 %0, %1, %2;" : "=f"(x) : "f"(a), "f"(b));
  return x;
}
DEVICE float square_root(float a) {
  float x;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(x) : "f"(a));
  return x;
}
DEVICE float inverse_root(float a) { return rsqrtf(a); }
DEVICE float power_of_two(float a) {
  float x;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(a));
  return x;
}
// sum (16 by 8) += a (16 by 16) times b (16 by 8), in mma.m16n8k16's fragments.
DEVICE void mma_bf16(float* sum, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
DEVICE void mma_f16(float* sum, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
