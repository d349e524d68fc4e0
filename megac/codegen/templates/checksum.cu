// Adds up a sum, over spans of memory, that any change of a word or of its place alters.

struct Span { const u8* address; u64 bytes; };  // aligned to 16 bytes, and of an even length

KERNEL(1024) megac_checksum(const Span* spans, int count, u64* sums) {
  const u32 thread = block_index() * 1024 + thread_index(), threads = BLOCKS * 1024;
  u64 sum = 0;
  for (int k = 0; k < count; k++) {
    const Span span = spans[k];
    const u32 pieces = span.bytes / 16;
    const auto add = [&](u32 word, u32 place) { sum += (u64)word * ((place ^ k * 0x85ebca6b) * 0x9e3779b2 + 1); };
#pragma unroll 4
    for (u32 piece = thread; piece < pieces; piece += threads) {
      u32 words[4];
      load_constant4(words, span.address + 16ull * piece);
#pragma unroll
      for (int j = 0; j < 4; j++) add(words[j], 4 * piece + j);
    }
    if (thread < span.bytes % 16 / 2) add(load_constant((const u16*)(span.address + 16ull * pieces) + thread), 4 * pieces + thread);
  }
  sums[thread] = sum;
}
