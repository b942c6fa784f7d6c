// Some rows of x times one expert's weights, on one thread.
#pragma once

#include "isa.h"
#include "matmul/packed/routines.h"
#include "matmul/routing.h"

namespace abele::matmul::packed {

struct Product {
  Rows rows;
  Matrix matrix;
  bool transposed, int8_activations;
};

class Pass {
 public:
  // More rows would not stay in the second-level cache. x @ W has dearer panels, so it needs more.
  static int64_t most_rows(const Product& product, Isa isa) {
    return !product.transposed ? kMostRows : isa == Isa::kAvx512 ? 192 : 132;
  }

  Pass(const Product& product, const Kernels& kernels, int64_t expert, const int64_t* rows, int64_t count);

  int64_t count() const { return count_; }
  int64_t strips() const { return divide_up(first_output_ + product_.rows.width, kStripWidth); }

  // The rows are first copied to chunks, in memory of this size that the caller gives.
  int64_t bytes() const { return chunks_ * lines_ * chunk_bytes_; }
  void use(char* memory) { memory_ = memory; }
  void prepare(Range rows) const;

  void multiply(Range strips) const;

 private:
  static constexpr int64_t kMostRows = 516;

  void stream(Range tiles) const;
  void multiply_strip(int64_t strip, Range chunks) const;
  void fill(Panel& panel, int64_t strip, int64_t chunk) const;
  void fill_untransposed(Panel& panel, int64_t step, int64_t chunk) const;
  // Writes kWidth columns of y from the sums of each line. The first is the expert's output `start`.
  template <int kWidth>
  void write(Line* sums, int64_t start) const;
  Lookahead look_ahead(int64_t strip, Range chunks) const;

  // The tile at this place among the expert's, or the matrix's last.
  const char* tile(int64_t index) const;
  int64_t runs_in(int64_t chunk) const;

  const Product& product_;
  const Kernels& kernels_;
  const int64_t* rows_;
  int64_t count_;
  bool is_rounded_;
  // A row of x is the sum of `terms_` rounded rows, which makes `lines_` in all.
  int64_t terms_, lines_;
  // An expert may start inside a tile. Then there are outputs to drop, or zeros to put before x.
  int64_t first_tile_, first_output_, first_input_;
  int64_t depth_, run_columns_, chunk_columns_, chunk_bytes_, chunks_;
  char* memory_ = nullptr;
};

// Writes a line of floats for each column of some steps of a tile, at `lines`. `bytes` is working space.
void dequantize(const Matrix& matrix, const Kernels& kernels, const char* tile, Range steps, Panel& bytes,
                float* lines);

}  // namespace abele::matmul::packed
