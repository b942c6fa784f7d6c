#include "matmul/packed/pass.h"

#include <algorithm>
#include <cstring>

namespace abele::matmul::packed {
namespace {

// Up to this many rows of float32, converting the bytes for each few is cheaper than a panel of floats.
constexpr int64_t kMostRowsForBytes = 16;
// The chunks of x that every strip meets before the next are begun.
constexpr int64_t kSlabBytes = 400 << 10;
// How far one row reads ahead of the codes.
constexpr int64_t kStreamAhead = 4096;

const char* codes_of(const Matrix& matrix, const char* tile, int64_t step) {
  return tile + matrix.codes_start + step * matrix.bits * kQuadBytes;
}

Range runs_of(const Matrix& matrix, Range steps) {
  const int each = matrix.run_columns == kStepColumns ? 1 : 2;
  return {steps.begin * each, steps.end * each};
}

// A whole line is the usual case, which the compiler copies without a call.
void copy_floats(float* target, const float* source, int64_t count) {
  if (count == kStripWidth) {
    std::memcpy(target, source, sizeof(Line));
  } else if (count > 0) {
    std::memcpy(target, source, count * sizeof(float));
  }
}

}  // namespace

void dequantize(const Matrix& matrix, const Kernels& kernels, const char* tile, Range steps, Panel& bytes,
                float* lines) {
  const Range runs = runs_of(matrix, steps);
  Lookahead none = {};
  kernels.read_scales(matrix, tile, runs, bytes, 0);
  kernels.unpack(matrix, codes_of(matrix, tile, steps.begin), steps.end - steps.begin, bytes.lines[0], none);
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

  method_ = product.int8_activations                   ? Method::kRounded
            : transposed && count <= kMostRowsForBytes ? Method::kBytes
                                                       : Method::kFloats;
  run_columns_ = transposed && method_ != Method::kFloats ? product.matrix.run_columns : kStepColumns;
  chunk_columns_ = method_ == Method::kFloats ? kPanelLines : kChunkRuns * run_columns_;
  chunks_ = divide_up(depth_, chunk_columns_);
  if (method_ == Method::kRounded) {
    chunk_bytes_ = sizeof(RoundedChunk);
    zero_ = transposed ? kernels.rounded_zero : kernels.transposed_zero;
  } else {
    chunk_bytes_ = method_ == Method::kBytes ? sizeof(ExactChunk) : sizeof(FloatChunk);
    zero_ = product.matrix.zero;
  }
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
      char* target = memory_ + (chunk * count_ + row) * chunk_bytes_;
      const int64_t start = chunk * chunk_columns_ - first_input_;
      const int64_t begin = std::max<int64_t>(start, 0), end = smaller(start + chunk_columns_, length);
      const bool is_whole = end - begin == chunk_columns_;
      ExactChunk padded;
      float* copy = method_ == Method::kRounded ? padded.values : reinterpret_cast<float*>(target);
      if (!is_whole) std::fill_n(copy, chunk_columns_, 0.0f);
      if (!is_whole || method_ != Method::kRounded) std::copy(x + begin, x + end, copy + begin - start);
      if (method_ == Method::kRounded) {
        kernels_.round(is_whole ? x + begin : copy, runs_in(chunk), run_columns_, zero_,
                       *reinterpret_cast<RoundedChunk*>(target));
      } else if (method_ == Method::kBytes) {
        kernels_.sum_runs(*reinterpret_cast<ExactChunk*>(target), runs_in(chunk), run_columns_);
      }
    }
  }
}

void Pass::multiply(Range strips) const {
  if (count_ == 1 && method_ == Method::kRounded && product_.transposed) {
    const int64_t tiles = divide_up(first_output_ + product_.rows.width, kTileRows);
    return stream({2 * strips.begin, smaller(2 * strips.end, tiles)});
  }
  const int64_t most = std::max<int64_t>(kSlabBytes / (count_ * chunk_bytes_), 2);
  const int64_t slab = divide_up(chunks_, divide_up(chunks_, most));
  for (int64_t chunk = 0; chunk < chunks_; chunk += slab) {
    for (int64_t strip = strips.begin; strip < strips.end; ++strip) {
      multiply_strip(strip, {chunk, smaller(chunk + slab, chunks_)});
    }
  }
}

void Pass::stream(Range tiles) const {
  const Matrix& matrix = product_.matrix;
  const int64_t width = product_.rows.width, chunk_steps = chunk_columns_ / kStepColumns;
  const auto* x = reinterpret_cast<const RoundedChunk*>(memory_);
  float* y = product_.rows.y + rows_[0] * width;
  Panel panel;
  for (int64_t index = tiles.begin; index < tiles.end; ++index) {
    const char* source = tile(index);
    // It moves through the scales too, so that memory is read in order and at an even pace.
    Lookahead lookahead = {reinterpret_cast<uintptr_t>(source) + matrix.codes_start + kStreamAhead, 0,
                           divide_up(matrix.tile_bytes, matrix.steps)};
    float sums[kTileRows] = {};
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const Range steps = {chunk * chunk_steps, smaller((chunk + 1) * chunk_steps, matrix.steps)};
      kernels_.read_scales(matrix, source, runs_of(matrix, steps), panel, 0);
      kernels_.stream(matrix, codes_of(matrix, source, steps.begin), steps.end - steps.begin, panel, x[chunk],
                      sums, lookahead);
    }
    const int64_t output = index * kTileRows - first_output_;
    if (output >= 0 && output + kTileRows <= width) {
      std::memcpy(y + output, sums, sizeof sums);
    } else {
      for (int64_t i = std::max<int64_t>(output, 0); i < smaller(output + kTileRows, width); ++i)
        y[i] = sums[i - output];
    }
  }
}

void Pass::multiply_strip(int64_t strip, Range chunks) const {
  const int64_t width = product_.rows.width, start = strip * kStripWidth - first_output_;
  const int64_t begin = std::max<int64_t>(start, 0), length = smaller(start + kStripWidth, width) - begin;
  const auto y = [&](int64_t row) { return product_.rows.y + rows_[row] * width + begin; };

  alignas(kCacheLine) Line sums[kMostRows];
  std::memset(sums, 0, count_ * sizeof(Line));
  if (chunks.begin > 0) {
    for (int64_t row = 0; row < count_; ++row) copy_floats(sums[row] + begin - start, y(row), length);
  }

  const bool transposed = product_.transposed;
  Multiply* const multiply = method_ == Method::kFloats  ? kernels_.multiply_floats
                             : method_ == Method::kBytes ? kernels_.multiply_bytes
                             : transposed                ? kernels_.multiply_rounded
                                                         : kernels_.multiply_transposed;
  const bool has_offsets = transposed && product_.matrix.offset_kind != Offsets::kNone;
  Lookahead lookahead = transposed ? look_ahead(strip + 1, chunks) : Lookahead{};
  Panel panel;
  for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
    transposed ? fill(panel, strip, chunk, lookahead) : fill_untransposed(panel, strip, chunk);
    multiply({&panel, memory_ + chunk * count_ * chunk_bytes_, sums, count_, runs_in(chunk), zero_,
              has_offsets, &lookahead});
  }
  for (int64_t row = 0; row < count_; ++row) copy_floats(y(row), sums[row] + begin - start, length);
}

// A strip's two tiles are one stretch of memory, which is fetched while the strip before is multiplied.
Lookahead Pass::look_ahead(int64_t strip, Range chunks) const {
  const Matrix& matrix = product_.matrix;
  const uintptr_t start =
      reinterpret_cast<uintptr_t>(matrix.data) + (first_tile_ + 2 * strip) * matrix.tile_bytes;
  const int64_t steps = smaller((chunks.end - chunks.begin) * chunk_columns_, depth_) / kStepColumns;
  const int64_t fetches =
      steps * ((method_ == Method::kFloats ? 0 : 2) + divide_up(count_, kernels_.rows_per_fetch));
  return {start, start + 2 * matrix.tile_bytes, divide_up(2 * matrix.tile_bytes, fetches * kCacheLine)};
}

void Pass::fill(Panel& panel, int64_t strip, int64_t chunk, Lookahead& lookahead) const {
  const Matrix& matrix = product_.matrix;
  const int64_t chunk_steps = chunk_columns_ / kStepColumns;
  const Range steps = {chunk * chunk_steps, smaller((chunk + 1) * chunk_steps, matrix.steps)};
  for (int half = 0; half < 2; ++half) {
    const char* source = tile(2 * strip + half);
    float* lines = panel.lines[0] + half * kTileRows;
    if (method_ == Method::kFloats) {
      Panel bytes;
      dequantize(matrix, kernels_, source, steps, bytes, lines);
    } else {
      kernels_.read_scales(matrix, source, runs_of(matrix, steps), panel, half);
      (method_ == Method::kBytes ? kernels_.unpack : kernels_.unpack_for_rounded)(
          matrix, codes_of(matrix, source, steps.begin), steps.end - steps.begin, lines, lookahead);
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
      const uintptr_t next = reinterpret_cast<uintptr_t>(codes_of(matrix, source, step + 1));
      for (int line = 0; line <= matrix.bits; ++line) {
        __builtin_prefetch(reinterpret_cast<const char*>(next + line * kCacheLine), 0, 2);
      }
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
    (method_ == Method::kRounded ? kernels_.transpose_and_round : kernels_.transpose)(columns, panel, run);
  }
}

}  // namespace abele::matmul::packed
