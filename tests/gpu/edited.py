"""Executors whose kernel source is edited first."""

from unittest import mock

from megac.codegen import source
from megac.runtime.cuda import CudaExecutor, CudaSpeculator
from megac.runtime.ranks import ALONE

_DELAY = """
DEVICE void maybe_delay() {
  u32 x = (u32)clock64() + 0x9e3779b9 * (blockIdx.x * 16 + threadIdx.x / 32);
  x = (x ^ x >> 16) * 0x7feb352d, x = (x ^ x >> 15) * 0x846ca68b, x ^= x >> 16;
  if (x % 2048 == 0) __nanosleep((x >> 11) % 64 ? (x >> 17) % 4000 : 100000);
}
// Threads
"""
_DELAYED = (
    "DEVICE void store_relaxed(u32* p, u32 word) {",
    "DEVICE void store_relaxed(u16* p, u16 half) {",
    "DEVICE void store_relaxed(u64* p, u64 word) {",
    "DEVICE void store_to_rank(u64* p, u64 word) {",
    "DEVICE void increment_relaxed(u32* p) {",
    "DEVICE void barrier_expect(u64* barrier, u32 bytes) {",
    "DEVICE void barrier_arrive_after_pieces(u64* barrier) {",
    "DEVICE void sync_threads() {",
    "DEVICE void store_flag(u32* flag, u32 word) {",
)


def replace_once(kernel, old, new):
    assert kernel.count(old) == 1, old
    return kernel.replace(old, new)


def with_delays(kernel):
    """A warp now and then sleeps for up to 4 us, and rarely for 100 us, before a store, signal, copy or barrier."""
    for opening in _DELAYED:
        kernel = replace_once(kernel, opening, opening + " maybe_delay();")
    return replace_once(kernel, "// Threads\n", _DELAY)


def with_unbounded_waits(kernel):
    opening = "u32 detail, All all, Poll poll) {"
    kernel = replace_once(kernel, opening, opening + " while (!all(poll())) pause(); return;")
    return replace_once(kernel, "shared.watch.keep(launch.halt);", ";")


def executor(lowered, edit=None, certified=None, ranks=ALONE):
    kernel = source.render(certified or lowered.certified)
    with mock.patch.object(source, "render", return_value=edit(kernel) if edit else kernel):
        return CudaExecutor(certified or lowered.certified, lowered.model.device, ranks=ranks)


def speculator(certified, device, edit):
    with mock.patch.object(source, "render", return_value=edit(source.render(certified))):
        return CudaSpeculator(certified, device)
