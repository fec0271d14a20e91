#include "cpu/resample.h"
#include "cpu/short_rows.h"

namespace prl::PRL_ISA {

void step(bool wide, Index rows, Index count, Index num_samples, int method, const Draw& draw,
          double threshold, Address thresholds, Address log_weights, Address log_increments,
          Address new_log_weights, Address filtered, Address log_evidence, Address ess, Address resampled,
          Address ancestors, int threads) {
  with_precision(wide, [&](auto zero) {
    using T = decltype(zero);
    const T equal_log_weight = 0 - std::log(double(num_samples));
    const auto decide = [&](Index r) PRL_BODY {
      const double row_threshold = thresholds ? at<double>(thresholds)[r] : threshold;
      return at<bool>(resampled)[r] = needs_resampling(at<T>(ess)[r], row_threshold, count);
    };

    if (std::max(count, num_samples) <= kShort) {
      return for_groups(rows, count, 16, threads, [&](Group group) {
        ShortRows weighed(group, at<T>(log_weights), count);
        const Doubles old_top = weighed.top, old_log_total = weighed.log_total();
        Doubles log_total = old_log_total, evidence{};
        if (log_increments) {
          const Doubles base = weighed.reweigh(group, at<T>(log_increments));
          log_total = weighed.log_total();
          evidence = (base - old_top) + weighed.top + (log_total - old_log_total);
        }
        evidence = weighed.total > 0 ? evidence : log_total;
        group.write(at<T>(log_evidence), evidence);
        group.write(at<T>(ess), weighed.ess());
        const Indices resamples =
            generate<Index>([&](int i) PRL_BODY { return i < group.rows && decide(group.first + i); });
        weighed.resample(group, resamples, num_samples, Method(method), draw, at<Index>(ancestors));
        const auto normalized = [&](int k) PRL_BODY { return weighed.normalized(k, log_total); };
        group.write(at<T>(filtered), count, normalized);
        group.write(at<T>(new_log_weights), num_samples, [&](int j) PRL_BODY {
          return resamples              ? splat(double(equal_log_weight))
                 : num_samples == count ? normalized(j)
                                        : evidence;
        });
      });
    }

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
        at<T>(log_evidence)[r] = evidence;
        at<T>(ess)[r] = row.ess();
        const bool resamples = decide(r);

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
