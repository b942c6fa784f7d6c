#include "matmul/routing.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace abele::matmul {
namespace {

bool is_all_zeros(const float* x, int64_t length) {
  // By their bits and in blocks, which the compiler turns into vectors.
  for (int64_t start = 0; start < length; start += 64) {
    uint32_t any = 0;
    for (int64_t i = start; i < smaller(start + 64, length); ++i) {
      uint32_t bits;
      std::memcpy(&bits, x + i, sizeof bits);
      any |= bits;
    }
    if (any << 1) return false;
  }
  return true;
}

}  // namespace

Routing::Routing(const Rows& rows) : starts_(rows.count + 2) {
  const auto expert_of = [&](int64_t row) { return rows.experts ? rows.experts[row] : 0; };
  order_.reserve(rows.rows);
  for (int64_t row = 0; row < rows.rows; ++row) {
    const int64_t expert = expert_of(row);
    if (expert < 0 || expert >= rows.count || is_all_zeros(rows.x + row * rows.depth, rows.depth)) {
      std::fill_n(rows.y + row * rows.width, rows.width, 0.0f);
    } else {
      order_.push_back(row);
      ++starts_[expert + 2];
    }
  }
  // Each start is one place late, and moves to its own as the rows before it are placed.
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  for (const int64_t row : std::vector(order_)) order_[starts_[expert_of(row) + 1]++] = row;
}

}  // namespace abele::matmul
