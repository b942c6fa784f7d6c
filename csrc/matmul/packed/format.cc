#include "matmul/packed/format.h"

#include <algorithm>
#include <utility>

namespace abele::matmul::packed {
namespace {

struct Format {
  int64_t rows, columns, bits, group_size, offsets, float_type, scale_bits, block_size;
};

constexpr int64_t kFixedNumbers = sizeof(Format) / sizeof(int64_t);

bool is_valid(const Format& format) {
  const bool whole_blocks =
      format.scale_bits > 0 && format.block_size % std::max<int64_t>(format.group_size, kStepColumns) == 0;
  return format.bits >= 2 && format.bits <= 8 && format.bits != 7 &&
         (format.group_size == 16 || format.group_size % kStepColumns == 0) && format.offsets <= 2 &&
         format.float_type <= 2 && format.scale_bits <= 8 && (format.block_size == 0 || whole_blocks);
}

void set_levels(Matrix& matrix, const int64_t* table) {
  if (!matrix.has_table) {
    matrix.zero = matrix.offset_kind == Offsets::kNone ? 1 << (matrix.bits - 1) : 0;
    matrix.largest = (1 << matrix.bits) - 1;
    return;
  }
  const auto [lowest, highest] = std::minmax_element(table, table + (1 << matrix.bits));
  matrix.zero = -*lowest;
  matrix.largest = *highest - *lowest;
  for (int code = 0; code < 16; ++code) matrix.table[code] = table[code % (1 << matrix.bits)] - *lowest;
}

void set_layout(Matrix& matrix, const Format& format) {
  matrix.tiles = divide_up(format.rows, kTileRows);
  matrix.steps = divide_up(format.columns, kStepColumns);
  matrix.run_columns = format.group_size == 16 ? 16 : kStepColumns;
  const auto count = [&](int64_t size) { return size ? divide_up(format.columns, size) : 1; };
  const auto runs = [&](int64_t size) { return (size ? size : INT32_MAX) / matrix.run_columns; };
  matrix.runs_per_group = runs(format.group_size);
  matrix.runs_per_block = runs(format.block_size);

  int64_t end = 0;
  const auto place = [&](int64_t size, int bits) {
    if (bits == 0) bits = matrix.float_type == FloatType::kFloat32 ? 32 : 16;
    return std::exchange(end, end + count(size) * bits * kTileRows / 8);
  };
  const bool added = matrix.offset_kind == Offsets::kAdded;
  matrix.scales.bits = format.scale_bits;
  matrix.scales.lowest = added ? 0 : -((1 << format.scale_bits) / 2);
  matrix.offsets.bits = added ? format.scale_bits : 8;
  if (format.scale_bits) matrix.scales.block_start = place(format.block_size, 0);
  if (format.scale_bits && added) matrix.offsets.block_start = place(format.block_size, 0);
  matrix.scales.start = place(format.group_size, matrix.scales.bits);
  if (matrix.offset_kind != Offsets::kNone)
    matrix.offsets.start = place(format.group_size, matrix.offsets.bits);
  matrix.codes_start = end;
  matrix.tile_bytes = end + matrix.steps * matrix.bits * kQuadBytes;
}

}  // namespace

std::optional<Matrix> describe(const int64_t* numbers, int64_t count) {
  const auto all_within = [&](int64_t begin, int64_t end, int64_t lowest, int64_t highest) {
    return std::all_of(numbers + begin, numbers + end,
                       [&](int64_t n) { return lowest <= n && n <= highest; });
  };
  if (count < kFixedNumbers || !all_within(0, kFixedNumbers, 0, INT32_MAX)) return std::nullopt;
  const Format format = {numbers[0], numbers[1], numbers[2], numbers[3],
                         numbers[4], numbers[5], numbers[6], numbers[7]};
  const int64_t levels = count - kFixedNumbers;
  if (!is_valid(format) || (levels > 0 && levels != 1 << format.bits) || levels > 16 ||
      !all_within(kFixedNumbers, count, INT8_MIN, INT8_MAX)) {
    return std::nullopt;
  }
  Matrix matrix = {};
  matrix.rows = format.rows;
  matrix.columns = format.columns;
  matrix.bits = format.bits;
  matrix.has_table = levels > 0;
  matrix.offset_kind = static_cast<Offsets>(format.offsets);
  matrix.float_type = static_cast<FloatType>(format.float_type);
  set_levels(matrix, numbers + kFixedNumbers);
  set_layout(matrix, format);
  return matrix;
}

}  // namespace abele::matmul::packed
