// Batch norm and ReLU on [steps, rows, channels], where each step has its own statistics:
//
//   y = max(0, weight z + bias)    z = (x - mean) / sqrt(variance + epsilon)
//
// Sums are taken over fixed blocks of rows and joined in double, so they do not depend on the threads.
#include <cmath>
#include <vector>

#include "cpu/bfloat16.h"
#include "cpu/kernels.h"
#include "cpu/math.h"
#include "cpu/threads.h"

namespace prl::PRL_ISA {
namespace {

constexpr Index kRows = 64;  // in a block, whose columns stay in the first-level cache between two passes

// One vector of channels in one block.
struct Column {
  Index channel, statistic, sum;  // offsets in [channels], [steps, 2, channels] and [blocks, 2, channels]
  Index begin, end;               // offsets in the values, `channels` apart
};

struct Grid {
  Index steps, rows, channels;
  int threads;
  Index blocks = ceil_div(rows, kRows);  // in a step

  Index rows_in(Index block) const { return std::min(kRows, rows - block * kRows); }

  template <class Body>
  void for_columns(Body body) const {
    for_ranges(steps * blocks, kRows * channels / 2, threads, [=, *this](Index begin, Index end) {
      for (Index task = begin; task < end; ++task) {
        const Index step = task / blocks, block = task % blocks;
        const Index first = (step * rows + block * kRows) * channels,
                    last = first + rows_in(block) * channels;
        for_vectors<float>(channels, [&](Index i, auto lanes) PRL_BODY {
          body(Column{i, 2 * step * channels + i, 2 * task * channels + i, first + i, last}, lanes);
        });
      }
    });
  }
};

struct Affine {
  Floats mean, scale, weight, bias;

  template <class Lanes>
  PRL_INLINE Affine(const NormArrays& arrays, Index channels, const Column& column, Lanes lanes)
      : mean(read(at<float>(arrays[3]) + column.statistic, lanes)),
        scale(read(at<float>(arrays[3]) + column.statistic + channels, lanes)),
        weight(read(at<float>(arrays[1]) + column.channel, lanes)),
        bias(read(at<float>(arrays[2]) + column.channel, lanes)) {}

  PRL_INLINE Floats standard(Floats x) const { return (x - mean) * scale; }
  PRL_INLINE Floats passed(Floats z, Floats value) const { return z * weight + bias <= 0 ? Floats{} : value; }
};

}  // namespace

void norm_relu(bool narrow, Index steps, Index rows, Index channels, double epsilon, double momentum,
               const NormArrays& arrays, Address running_mean, Address running_variance, Address result,
               int threads) {
  with_storage(narrow, [&](auto zero) {
    using T = decltype(zero);
    const Grid grid{steps, rows, channels, threads};
    const T* x = at<T>(arrays[0]);
    std::vector<float> storage(2 * steps * grid.blocks * channels);
    float* sums = storage.data();  // each block's mean, and its sum of squared deviations from that
    grid.for_columns([=](const Column& column, auto lanes) PRL_BODY {
      Floats mean = {}, squares = {};
      for (Index i = column.begin; i < column.end; i += channels) mean += read(x + i, lanes);
      mean /= float(ceil_div(column.end - column.begin, channels));
      for (Index i = column.begin; i < column.end; i += channels) {
        const Floats deviation = read(x + i, lanes) - mean;
        squares += deviation * deviation;
      }
      write(sums + column.sum, mean, lanes);
      write(sums + column.sum + channels, squares, lanes);
    });

    for (Index step = 0; step < steps; ++step) {
      std::vector<double> mean(channels), squares(channels);
      for (Index block = 0; block < grid.blocks; ++block) {  // Chan's update
        const float* own = sums + 2 * (step * grid.blocks + block) * channels;
        const double before = block * kRows, share = grid.rows_in(block) / (before + grid.rows_in(block));
        for (Index i = 0; i < channels; ++i) {
          const double shift = own[i] - mean[i];
          mean[i] += share * shift;
          squares[i] += own[channels + i] + before * share * shift * shift;
        }
      }
      float *statistics = at<float>(arrays[3], 2 * step * channels), *kept_mean = at<float>(running_mean);
      float* kept_variance = at<float>(running_variance);
      for (Index i = 0; i < channels; ++i) {
        statistics[i] = mean[i];
        statistics[channels + i] = 1 / std::sqrt(squares[i] / rows + epsilon);
        kept_mean[i] += momentum * (mean[i] - kept_mean[i]);
        kept_variance[i] += momentum * (squares[i] / (rows - 1) - kept_variance[i]);
      }
    }

    T* y = at<T>(result);
    grid.for_columns([=](const Column& column, auto lanes) PRL_BODY {
      const Affine affine(arrays, channels, column, lanes);
      for (Index i = column.begin; i < column.end; i += channels) {
        const Floats z = affine.standard(read(x + i, lanes));
        write(y + i, affine.passed(z, z * affine.weight + affine.bias), lanes);
      }
    });
  });
}

// With g the gradient where y > 0: d bias = Σ g, d weight = Σ g z, and within a step
// dx = weight (g - mean(g) - z mean(g z)) / sqrt(variance + epsilon).
void norm_relu_backward(bool narrow, Index steps, Index rows, Index channels, const NormArrays& arrays,
                        Address grad_result, Address grad, Address totals, int threads) {
  with_storage(narrow, [&](auto zero) {
    using T = decltype(zero);
    const Grid grid{steps, rows, channels, threads};
    const T *x = at<T>(arrays[0]), *dy = at<T>(grad_result);
    std::vector<float> storage(2 * steps * grid.blocks * channels);
    float *sums = storage.data(), *step_sums = at<float>(totals);
    grid.for_columns([=](const Column& column, auto lanes) PRL_BODY {
      const Affine affine(arrays, channels, column, lanes);
      Floats weighted = {}, plain = {};
      for (Index i = column.begin; i < column.end; i += channels) {
        const Floats z = affine.standard(read(x + i, lanes)), g = affine.passed(z, read(dy + i, lanes));
        weighted += g * z, plain += g;
      }
      write(sums + column.sum, weighted, lanes);
      write(sums + column.sum + channels, plain, lanes);
    });

    for (Index step = 0; step < steps; ++step) {
      std::vector<double> total(2 * channels);
      for (Index block = step * grid.blocks; block < (step + 1) * grid.blocks; ++block) {
        for (Index i = 0; i < 2 * channels; ++i) total[i] += sums[2 * block * channels + i];
      }
      std::copy(total.begin(), total.end(), step_sums + 2 * step * channels);
    }

    T* dx = at<T>(grad);
    grid.for_columns([=](const Column& column, auto lanes) PRL_BODY {
      const Affine affine(arrays, channels, column, lanes);
      const Floats weighted = read(step_sums + column.statistic, lanes) / float(rows);
      const Floats plain = read(step_sums + column.statistic + channels, lanes) / float(rows);
      for (Index i = column.begin; i < column.end; i += channels) {
        const Floats z = affine.standard(read(x + i, lanes)), g = affine.passed(z, read(dy + i, lanes));
        write(dx + i, affine.weight * affine.scale * (g - plain - z * weighted), lanes);
      }
    });
  });
}

}  // namespace prl::PRL_ISA
