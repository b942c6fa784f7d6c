#include "simd/avx2.h"

#include "int4_matmul/routines.h"

const abele::int4::Routines abele::int4::kAvx2Routines = routines_for<Avx2>();
