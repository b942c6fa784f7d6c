// Which instruction sets this build and this processor have in common.
#pragma once

#include <optional>
#include <string_view>

namespace abele {

// kAvx512Floats is AVX-512 without VNNI. It has no routines of its own, and takes those of its neighbours.
enum class Isa { kAvx512, kAvx512Floats, kAvx2, kNeon, kPortable };

// The instruction set called `name`, if it can run here.
std::optional<Isa> find_supported_isa(std::string_view name);

// A kernel's table of functions. Its routines.cc, compiled once for each instruction set, defines them.
template <class Routines, Isa>
const Routines& compiled_routines();

template <class Routines>
const Routines& routines_of([[maybe_unused]] Isa isa) {
#ifdef ABELE_X86
  if (isa == Isa::kAvx512) return compiled_routines<Routines, Isa::kAvx512>();
  if (isa == Isa::kAvx2 || isa == Isa::kAvx512Floats) return compiled_routines<Routines, Isa::kAvx2>();
#endif
#ifdef ABELE_ARM
  if (isa == Isa::kNeon) return compiled_routines<Routines, Isa::kNeon>();
#endif
  return compiled_routines<Routines, Isa::kPortable>();
}

// For the kernels that multiply only floats, which CMakeLists.txt builds without VNNI.
template <class Routines>
const Routines& float_routines_of(Isa isa) {
  return routines_of<Routines>(isa == Isa::kAvx512Floats ? Isa::kAvx512 : isa);
}

}  // namespace abele
