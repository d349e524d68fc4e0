// Follows the generated source: the one function that Python calls. It leaves the first fault, if any, in `fault`.

template <class Argument> void enter(void (*entry)(Argument), const void* launch) { entry(*(const Argument*)launch); }

extern "C" __attribute__((visibility("default")))
void twin_launch(const void* const* launches, int ranks, int blocks, int shared_bytes, const u64* allocations, int count, int seed, char* fault) {
  twin::Machine machine;
  machine.allocations.resize(ranks + 1);
  for (int k = 0; k < count; k++) machine.allocations[allocations[3 * k]].emplace_back(allocations[3 * k + 1], allocations[3 * k + 2]);
  for (twin::Allocations& own : machine.allocations) std::sort(own.begin(), own.end());
  machine.random.seed(seed);
  machine.blocks = blocks, machine.shared_bytes = shared_bytes;
  machine.kernel = [launches] { if (const void* launch = launches[twin::rank()]) enter(ENTRY, launch); };  // else the rank has died
  twin::run(machine, ranks, THREADS);
  strcpy(fault, machine.fault);
}
