#include "simd/portable.h"

#include "int4_matmul/routines.h"

const abele::int4::Routines abele::int4::kPortableRoutines = routines_for<Portable>();
