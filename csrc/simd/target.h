// The instruction set that this file is being compiled for.
#pragma once

#if defined(ABELE_TARGET_Avx512)
#include "simd/avx512.h"
#elif defined(ABELE_TARGET_Avx2)
#include "simd/avx2.h"
#elif defined(ABELE_TARGET_Neon)
#include "simd/neon.h"
#else
#include "simd/portable.h"
#endif

namespace abele {
namespace {

using Target = ABELE_TARGET;

}  // namespace
}  // namespace abele
