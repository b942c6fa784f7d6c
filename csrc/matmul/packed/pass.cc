#include "matmul/packed/pass.h"

#include <algorithm>
#include <cstring>

namespace abele::matmul::packed {
namespace {

// Three bytes hold an activation to 2^-24 of the largest in its run, as float32 would hold their sum. For few
// rows, three products of bytes are faster than converting the weights to floats.
constexpr int64_t kExactTerms = 3, kMostRowsAsTerms = 16;
// Up to this many rounded rows, memory is the limit, and is best read at an even pace.
constexpr int64_t kMostStreamedRows = 16;
// The chunks of x that every strip meets before the next are begun.
constexpr int64_t kSlabBytes = 400 << 10;
// The next strip of y is fetched for so many rows at a time, between their products.
constexpr int64_t kRowsPerFetch = 12;
// How far few rows read ahead of the codes.
constexpr int64_t kStreamAhead = 4096;

const char* codes_of(const Matrix& matrix, const char* tile, int64_t step) {
  return tile + matrix.codes_start + step * matrix.bits * kQuadBytes;
}

// The address may lie outside the array.
void fetch_line(const void* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 0, 2);
}

Range runs_of(const Matrix& matrix, Range steps) {
  const int each = matrix.run_columns == kStepColumns ? 1 : 2;
  return {steps.begin * each, steps.end * each};
}

// The compiler copies the usual count without a call.
template <int kUsual = kStripWidth>
void copy_floats(float* target, const float* source, int64_t count) {
  if (count == kUsual) {
    std::memcpy(target, source, kUsual * sizeof(float));
  } else if (count > 0) {
    std::memcpy(target, source, count * sizeof(float));
  }
}

}  // namespace

void dequantize(const Matrix& matrix, const Kernels& kernels, const char* tile, Range steps, Panel& bytes,
                float* lines) {
  const Range runs = runs_of(matrix, steps);
  kernels.read_scales(matrix, tile, runs, bytes, 0);
  kernels.unpack(matrix, codes_of(matrix, tile, steps.begin), steps.end - steps.begin, bytes.lines[0]);
  kernels.expand(matrix, bytes, 0, runs.end - runs.begin, lines);
}

Pass::Pass(const Product& product, const Kernels& kernels, int64_t expert, const int64_t* rows, int64_t count)
    : product_(product), kernels_(kernels), rows_(rows), count_(count) {
  const bool transposed = product.transposed;
  const int64_t first_row = expert * (transposed ? product.rows.width : product.rows.depth);
  first_tile_ = first_row / kTileRows;
  first_output_ = transposed ? first_row % kTileRows : 0;
  first_input_ = transposed ? 0 : first_row % kTileRows;
  depth_ = divide_up(first_input_ + product.rows.depth, kStepColumns) * kStepColumns;

  terms_ = !product.int8_activations && transposed && count <= kMostRowsAsTerms ? kExactTerms : 1;
  lines_ = count * terms_;
  is_rounded_ = product.int8_activations || terms_ > 1;
  run_columns_ = transposed && is_rounded_ ? product.matrix.run_columns : kStepColumns;
  chunk_columns_ = is_rounded_ ? kChunkRuns * run_columns_ : kPanelLines;
  chunk_bytes_ = is_rounded_ ? sizeof(RoundedChunk) : sizeof(FloatChunk);
  chunks_ = divide_up(depth_, chunk_columns_);
}

const char* Pass::tile(int64_t index) const {
  const Matrix& matrix = product_.matrix;
  return matrix.data + smaller(first_tile_ + index, matrix.tiles - 1) * matrix.tile_bytes;
}

int64_t Pass::runs_in(int64_t chunk) const {
  const int64_t columns = smaller(chunk_columns_, depth_ - chunk * chunk_columns_);
  return run_columns_ == kStepColumns ? columns / kStepColumns : columns / (kStepColumns / 2);
}

void Pass::prepare(Range rows) const {
  const int64_t length = product_.rows.depth;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* x = product_.rows.x + rows_[row] * length;
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      char* target = memory_ + (chunk * lines_ + row * terms_) * chunk_bytes_;
      const int64_t start = chunk * chunk_columns_ - first_input_;
      const int64_t begin = std::max<int64_t>(start, 0), end = smaller(start + chunk_columns_, length);
      const bool is_whole = end - begin == chunk_columns_;
      float padded[kChunkRuns * kStepColumns];
      float* copy = is_rounded_ ? padded : reinterpret_cast<float*>(target);
      if (!is_whole) std::fill_n(copy, chunk_columns_, 0.0f);
      if (!is_whole || !is_rounded_) std::copy(x + begin, x + end, copy + begin - start);
      if (is_rounded_) {
        kernels_.round(is_whole ? x + begin : copy, runs_in(chunk), run_columns_,
                       product_.transposed ? kernels_.levels : kernels_.transposed_levels, terms_,
                       reinterpret_cast<RoundedChunk*>(target));
      }
    }
  }
}

template <int kWidth>
void Pass::write(Line* sums, int64_t start) const {
  const int64_t width = product_.rows.width, begin = std::max<int64_t>(start, 0);
  const int64_t length = smaller(start + kWidth, width) - begin;
  for (int64_t row = 0; row < count_; ++row, sums += terms_) {
    if (terms_ == kExactTerms) {
      for (int i = 0; i < kWidth; ++i) sums[0][i] += sums[1][i] + sums[2][i];
    }
    copy_floats<kWidth>(product_.rows.y + rows_[row] * width + begin, sums[0] + begin - start, length);
  }
}

void Pass::multiply(Range strips) const {
  if (lines_ <= kMostStreamedRows && is_rounded_ && product_.transposed) {
    const int64_t tiles = divide_up(first_output_ + product_.rows.width, kTileRows);
    return stream({2 * strips.begin, smaller(2 * strips.end, tiles)});
  }
  const int64_t most = std::max<int64_t>(kSlabBytes / (lines_ * chunk_bytes_), 2);
  const int64_t slab = divide_up(chunks_, divide_up(chunks_, most));
  for (int64_t chunk = 0; chunk < chunks_; chunk += slab) {
    for (int64_t strip = strips.begin; strip < strips.end; ++strip) {
      multiply_strip(strip, {chunk, smaller(chunk + slab, chunks_)});
    }
  }
}

void Pass::stream(Range tiles) const {
  const Matrix& matrix = product_.matrix;
  const int64_t chunk_steps = chunk_columns_ / kStepColumns;
  // It moves through the scales too, so that memory is read in order and at an even pace.
  Lookahead lookahead = {0, 0, divide_up(matrix.tile_bytes, matrix.steps)};
  Panel panel;
  alignas(kCacheLine) Line sums[kMostStreamedRows];
  Block block = {&panel, nullptr, sums, lines_, 0, matrix.offset_kind != Offsets::kNone, &lookahead};
  for (int64_t index = tiles.begin; index < tiles.end; ++index) {
    const char* source = tile(index);
    lookahead.next = reinterpret_cast<uintptr_t>(source) + matrix.codes_start + kStreamAhead;
    for (int64_t row = 0; row < lines_; ++row) std::fill_n(sums[row], kTileRows, 0.0f);
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const int64_t step = chunk * chunk_steps;
      const Range runs = runs_of(matrix, {step, smaller(step + chunk_steps, matrix.steps)});
      kernels_.read_scales(matrix, source, runs, panel, 0);
      block.chunks = memory_ + chunk * lines_ * chunk_bytes_;
      block.runs = runs.end - runs.begin;
      kernels_.stream(matrix, codes_of(matrix, source, step), block);
    }
    write<kTileRows>(sums, index * kTileRows - first_output_);
  }
}

void Pass::multiply_strip(int64_t strip, Range chunks) const {
  const int64_t width = product_.rows.width, start = strip * kStripWidth - first_output_;
  const int64_t begin = std::max<int64_t>(start, 0), length = smaller(start + kStripWidth, width) - begin;
  const auto y = [&](int64_t row) { return product_.rows.y + rows_[row] * width + begin; };

  alignas(kCacheLine) Line sums[kMostRows];
  std::memset(sums, 0, lines_ * sizeof(Line));
  if (chunks.begin > 0) {
    for (int64_t row = 0; row < count_; ++row)
      copy_floats(sums[row * terms_] + begin - start, y(row), length);
  }

  const bool transposed = product_.transposed;
  Multiply* const multiply = !is_rounded_ ? kernels_.multiply_floats
                             : transposed ? kernels_.multiply_rounded
                                          : kernels_.multiply_transposed;
  const bool has_offsets = transposed && product_.matrix.offset_kind != Offsets::kNone;
  Lookahead lookahead = transposed ? look_ahead(strip + 1, chunks) : Lookahead{};
  Panel panel;
  for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
    transposed ? fill(panel, strip, chunk) : fill_untransposed(panel, strip, chunk);
    for (int64_t first = 0, count; first < lines_; first += count) {
      count = lines_ - first < 2 * kRowsPerFetch ? lines_ - first : kRowsPerFetch;
      for (int64_t row = first; chunk == chunks.begin && row < smaller(first + count, count_); ++row) {
        for (int line = 1; line <= 2; ++line) fetch_line(y(row), sizeof(Line) + line * kCacheLine - 1);
      }
      multiply({&panel, memory_ + (chunk * lines_ + first) * chunk_bytes_, sums + first, count,
                runs_in(chunk), has_offsets, &lookahead});
    }
  }
  write<kStripWidth>(sums, start);
}

// A strip's two tiles are one stretch of memory, which is fetched while the strip before is multiplied.
Lookahead Pass::look_ahead(int64_t strip, Range chunks) const {
  const Matrix& matrix = product_.matrix;
  const uintptr_t start =
      reinterpret_cast<uintptr_t>(matrix.data) + (first_tile_ + 2 * strip) * matrix.tile_bytes;
  const int64_t steps = smaller((chunks.end - chunks.begin) * chunk_columns_, depth_) / kStepColumns;
  const int64_t fetches = steps * kernels_.fetches(lines_);
  return {start, start + 2 * matrix.tile_bytes, divide_up(2 * matrix.tile_bytes, fetches)};
}

void Pass::fill(Panel& panel, int64_t strip, int64_t chunk) const {
  const Matrix& matrix = product_.matrix;
  const int64_t chunk_steps = chunk_columns_ / kStepColumns;
  const Range steps = {chunk * chunk_steps, smaller((chunk + 1) * chunk_steps, matrix.steps)};
  for (int half = 0; half < 2; ++half) {
    const char* source = tile(2 * strip + half);
    float* lines = panel.lines[0] + half * kTileRows;
    if (!is_rounded_) {
      Panel bytes;
      dequantize(matrix, kernels_, source, steps, bytes, lines);
    } else {
      kernels_.read_scales(matrix, source, runs_of(matrix, steps), panel, half);
      kernels_.unpack_for_rounded(matrix, codes_of(matrix, source, steps.begin), steps.end - steps.begin,
                                  lines);
    }
  }
}

void Pass::fill_untransposed(Panel& panel, int64_t step, int64_t chunk) const {
  const Matrix& matrix = product_.matrix;
  alignas(kCacheLine) Line columns[kStepColumns];
  Panel bytes;
  for (int64_t run = 0; run < runs_in(chunk); ++run) {
    for (int half = 0; half < 2; ++half) {
      const char* source = tile(chunk * chunk_columns_ / kTileRows + 2 * run + half);
      const char* codes = codes_of(matrix, source, step);
      for (int line = 0; line <= matrix.bits; ++line) fetch_line(codes, (matrix.bits + line) * kCacheLine);
      dequantize(matrix, kernels_, source, {step, step + 1}, bytes, columns[0] + half * kTileRows);
    }
    // Another expert's rows meet zeros, but they would coarsen the rounding.
    const int64_t first = chunk * chunk_columns_ + run * kStepColumns - first_input_;
    if (const int64_t own = product_.rows.depth - first; first < 0 || own < kStripWidth) {
      for (Line& line : columns) {
        std::fill(line, line + std::max<int64_t>(-first, 0), 0.0f);
        std::fill(line + smaller(own, kStripWidth), line + kStripWidth, 0.0f);
      }
    }
    (is_rounded_ ? kernels_.transpose_and_round : kernels_.transpose)(columns, panel, run);
  }
}

}  // namespace abele::matmul::packed
