// Which rows of x each matrix of a product meets.
#pragma once

#include <vector>

#include "sizes.h"

namespace abele::matmul {

// y (rows, width) from x (rows, depth). Row i meets matrix `experts[i]` of `count`, or without `experts` the
// only one.
struct Rows {
  const float* x;
  float* y;
  const int32_t* experts;
  int64_t rows, depth, width, count;
};

// The rows that need work, sorted by expert. The others, which are all zeros or name no expert, get zeros in
// y.
class Routing {
 public:
  explicit Routing(const Rows& rows);

  int64_t total() const { return order_.size(); }
  int64_t count(int64_t expert) const { return starts_[expert + 1] - starts_[expert]; }
  const int64_t* rows(int64_t expert) const { return order_.data() + starts_[expert]; }

 private:
  std::vector<int64_t> order_, starts_;
};

}  // namespace abele::matmul
