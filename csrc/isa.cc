#include "isa.h"

#include <vector>

#include "export.h"

#ifdef ABELE_X86
#include <cpuid.h>
#elif defined(ABELE_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace abele {
namespace {

struct NamedIsa {
  const char* name;
  Isa isa;
};

#ifdef ABELE_X86
bool has_avx2() {
  // Older Clangs do not know F16C by name.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

#ifdef ABELE_EMULATE_AVX512
bool has_avx512() { return has_avx2(); }

bool has_vnni() { return true; }
#else
bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
}

bool has_vnni() { return __builtin_cpu_supports("avx512vnni"); }
#endif
#endif

#ifdef ABELE_ARM
bool has_neon_dot_product() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__ARM_FEATURE_DOTPROD)
  return true;
#else
  return false;
#endif
}
#endif

// Fastest first.
const std::vector<NamedIsa>& supported_isas() {
  static const std::vector<NamedIsa> supported = [] {
    std::vector<NamedIsa> found;
#ifdef ABELE_X86
    if (has_avx512() && has_vnni()) found.push_back({"avx512", Isa::kAvx512});
    if (has_avx512() && !has_vnni()) found.push_back({"avx512f", Isa::kAvx512Floats});
    if (has_avx2()) found.push_back({"avx2", Isa::kAvx2});
#endif
#ifdef ABELE_ARM
    if (has_neon_dot_product()) found.push_back({"neon", Isa::kNeon});
#endif
    found.push_back({"portable", Isa::kPortable});
    return found;
  }();
  return supported;
}

}  // namespace

std::optional<Isa> find_supported_isa(std::string_view name) {
  for (const NamedIsa& candidate : supported_isas()) {
    if (name == candidate.name) return candidate.isa;
  }
  return std::nullopt;
}

// The name of the rank-th fastest instruction set that can run here; null past the last.
ABELE_EXPORT const char* abele_supported_isa(size_t rank) {
  return rank < supported_isas().size() ? supported_isas()[rank].name : nullptr;
}

}  // namespace abele
