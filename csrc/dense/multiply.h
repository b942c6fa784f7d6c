#pragma once

#include "dense/routines.h"
#include "parallel.h"

namespace abele::dense {

// Writes all of y. No extent may be zero.
void multiply(const Problem& problem, const Routines& routines, const Workers& workers);

}  // namespace abele::dense
