#include "cpu/resample.h"

namespace prl::PRL_ISA {

void step(bool wide, Index rows, Index count, Index num_samples, int method, const Draw& draw,
          double threshold, Address thresholds, Address log_weights, Address log_increments,
          Address new_log_weights, Address filtered, Address log_evidence, Address ess, Address resampled,
          Address ancestors, int threads) {
  with_precision(wide, [&](auto zero) {
    using T = decltype(zero);
    const T equal_log_weight = 0 - std::log(double(num_samples));
    const Index cycles = 100 + 2 * count + Resampler<T>::cycles(count, num_samples);

    for_rows(rows, cycles, threads, [&](Index begin, Index end, int row_threads) {
      Row<T> old(count), row(count);
      Resampler<T> resampler(count, num_samples, method, draw, row_threads);
      for (Index r = begin; r < end; ++r) {
        T *const row_filtered = at<T>(filtered, r * count), *const row_new =
                                                                at<T>(new_log_weights, r * num_samples);
        Index* const row_ancestors = at<Index>(ancestors, r * num_samples);
        if (log_increments) {
          row.reweigh(old, at<T>(log_weights, r * count), at<T>(log_increments, r * count), row_filtered,
                      row_threads);
        } else {
          row.weigh(at<T>(log_weights, r * count), row_threads);
        }
        const double log_total = row.log_total();
        const T evidence = !row.is_good()   ? log_total
                           : log_increments ? (row.base - old.top) + row.top + (log_total - old.log_total())
                                            : 0;
        const T row_ess = row.ess();
        const bool resamples =
            needs_resampling(row_ess, thresholds ? at<double>(thresholds)[r] : threshold, count);
        at<T>(log_evidence)[r] = evidence;
        at<T>(ess)[r] = row_ess;
        at<bool>(resampled)[r] = resamples;

        // Resampling goes first: it reads the centred sums, which normalising overwrites.
        if (resamples) {
          resampler(row, r, row_ancestors);
        } else {
          write_identity(count, num_samples, row_ancestors, row_threads);
        }
        const bool keeps_weights = !resamples && num_samples == count;
        row.for_normalized(log_total, row_threads, [=](Index k, auto lanes, Vector<T> values) PRL_BODY {
          store(row_filtered + k, values, lanes);
          if (keeps_weights) store(row_new + k, values, lanes);
        });
        if (keeps_weights) continue;
        for_ranges(num_samples, 1, row_threads, [=](Index from, Index to) {
          fill(row_new + from, to - from, resamples ? equal_log_weight : evidence);
        });
      }
    });
  });
}

}  // namespace prl::PRL_ISA
