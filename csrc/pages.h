#pragma once

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace abele {

// XLA maps a run's temporaries afresh each time, and with small pages the faults can take a fifth of a step
// of training. So this asks for huge ones in a large result, as NumPy does for its arrays, and around it,
// where the results of XLA's own ops lie. It is only advice: failure changes nothing.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < kHugePage / 4) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t reach = 4 * (bytes < 2 * kHugePage ? bytes : 2 * kHugePage);
  const uintptr_t begin = (address - reach) & -kHugePage;
  const uintptr_t end = (address + bytes + reach + kHugePage - 1) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace abele
