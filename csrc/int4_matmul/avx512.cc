#include "simd/avx512.h"

#include "int4_matmul/routines.h"

const abele::int4::Routines abele::int4::kAvx512Routines = routines_for<Avx512>();
