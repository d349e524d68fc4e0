// Follows the generated source: the one function that Python calls. It leaves the first fault, if any, in `fault`.

template <class Argument> void enter(void (*entry)(Argument), const void* launch) { entry(*(const Argument*)launch); }

extern "C" __attribute__((visibility("default")))
void twin_launch(const void* launch, int blocks, int shared_bytes, const u64* allocations, int count, int seed, char* fault) {
  twin::Machine machine;
  for (int k = 0; k < count; k++) machine.allocations.emplace_back(allocations[2 * k], allocations[2 * k + 1]);
  std::sort(machine.allocations.begin(), machine.allocations.end());
  machine.random.seed(seed);
  machine.shared_bytes = shared_bytes;
  machine.kernel = [launch] { enter(ENTRY, launch); };
  twin::run(machine, blocks, THREADS);
  strcpy(fault, machine.fault);
}
