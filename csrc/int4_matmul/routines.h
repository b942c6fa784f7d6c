#pragma once

#include "int4_matmul/axpy.h"
#include "int4_matmul/blocked.h"
#include "int4_matmul/dot.h"

namespace abele::int4 {
namespace {

template <class V>
constexpr Routines routines_for() {
  return {V::kLanes, Dot<V>::prepare, Dot<V>::run, Axpy<V>::run, Blocked<V>::run};
}

}  // namespace
}  // namespace abele::int4
