#include <atomic>
#include <numeric>
#include <utility>

#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace prl::PRL_ISA {
namespace {

PRL_INLINE bool in_range(Index ancestor, Index count) {
  return std::uint64_t(ancestor) < std::uint64_t(count);
}

// Copies Unit or more bytes in moves of that fixed size, the last of which overlaps.
template <int Unit, bool Exact>
PRL_INLINE void copy_particle(char* to, const char* from, Index bytes) {
  std::memcpy(to, from, Unit);
  if constexpr (Exact) return;
  if constexpr (Unit == PRL_VECTOR_BYTES) {
    for (Index i = Unit; i < bytes - Unit; i += Unit) std::memcpy(to + i, from + i, Unit);
  }
  std::memcpy(to + bytes - Unit, from + bytes - Unit, Unit);
}

template <int Unit, bool Exact>
bool copy_particles(Index slots, Index count, Index num_samples, Index any_bytes, const char* particles,
                    const Index* ancestors, char* gathered, int threads) {
  std::atomic<bool> valid = true;
  for_ranges(slots, 1 + any_bytes / 16, threads, [=, &valid](Index begin, Index end) {
    const Index bytes = Exact ? Unit : any_bytes, limit = count;
    const Index* const indices = ancestors;
    char* const out = gathered;
    for (Index row = begin / num_samples; begin < end; ++row) {
      const char* source = particles + row * count * bytes;
#pragma GCC unroll 4
      for (const Index stop = std::min(end, (row + 1) * num_samples); begin < stop; ++begin) {
        const Index ancestor = indices[begin];
        if (!in_range(ancestor, limit)) return void(valid = false);
        copy_particle<Unit, Exact>(out + begin * bytes, source + ancestor * bytes, bytes);
      }
    }
  });
  return valid;
}

// Fills the slots in [begin, end) that are not their own ancestors. Listing them first saves a branch each.
template <int Unit, bool Exact>
void fill_vacant(char* particles, Index stride, Index bytes, const Index* ancestors, Index begin, Index end) {
  constexpr Index kChunk = 256;
  for (; begin < end; begin += kChunk) {
    Index vacant[kChunk], found = 0;
    for (Index k = begin; k < std::min(end, begin + kChunk); ++k) {
      vacant[found] = k;
      found += ancestors[k] != k;
    }
    for (Index i = 0; i < found; ++i) {
      copy_particle<Unit, Exact>(particles + vacant[i] * stride, particles + ancestors[vacant[i]] * stride,
                                 bytes);
    }
  }
}

// The two loops over particles of `bytes`.
template <int Unit = PRL_VECTOR_BYTES>
auto copiers_for(Index bytes) {
  if constexpr (Unit > 1) {
    if (bytes < Unit) return copiers_for<Unit / 2>(bytes);
  }
  return bytes == Unit ? std::pair(&copy_particles<Unit, true>, &fill_vacant<Unit, true>)
                       : std::pair(&copy_particles<Unit, false>, &fill_vacant<Unit, false>);
}

struct Order {
  bool valid, sorted;
};

Order inspect(const Index* ancestors, Index size, Index count, int threads) {
  std::atomic<bool> valid = true, sorted = true;
  for_ranges(size, 1, threads, [&, ancestors, count](Index begin, Index end) {
    // Each fault sets a sign bit. Unsigned arithmetic cannot overflow, whatever the caller passed.
    const auto* values = reinterpret_cast<const std::uint64_t*>(ancestors);
    std::uint64_t outside = 0, descents = 0;
    for (Index j = begin; j < end; ++j) outside |= values[j] | (count - 1 - values[j]);
    for (Index j = std::max<Index>(begin, 1); j < end; ++j) descents |= values[j] - values[j - 1];
    if (outside >> 63) valid.store(false, std::memory_order_relaxed);
    if (descents >> 63) sorted.store(false, std::memory_order_relaxed);
  });
  return {valid, sorted};
}

// The tail goes in pieces of fixed sizes, which unlike masked stores can be read back at once.
template <class T, int Lanes = kLanes<T>>
PRL_INLINE void add(T* to, const T* from, Index width) {
  const auto add_piece = [&]() PRL_BODY {
    std::conditional_t<Lanes == 1, T, Vector<T, Lanes>> sum, term;
    std::memcpy(&sum, to, sizeof sum), std::memcpy(&term, from, sizeof term);
    sum += term;
    std::memcpy(to, &sum, sizeof sum);
    to += Lanes, from += Lanes;
  };
  if constexpr (Lanes == kLanes<T>) {
    for (; width >= Lanes; width -= Lanes) add_piece();
  } else if (width & Lanes) {
    add_piece();
  }
  if constexpr (Lanes > 1) add<T, Lanes / 2>(to, from, width);
}

// Sums the gradients of one row's slots into their ancestors. Every sum has a fixed order, and takes at
// most kChunk terms in single precision.
template <class T>
class Scatter {
 public:
  static constexpr Index kChunk = 2048;

  // A slot's gradient is `width` elements, and the next slot's is `stride` elements on.
  Scatter(Index count, Index slots, Index stride, int threads)
      : count_(count), slots_(slots), stride_(stride), threads_(threads) {}

  bool operator()(const T* grads, const Index* ancestors, T* sums, Index width) {
    width_ = width;
    const Order order = inspect(ancestors, slots_, count_, threads_);
    if (!order.valid) return false;
    const auto slot = [=, stride = stride_](Index j) PRL_BODY { return grads + j * stride; };
    if (order.sorted) {
      add_sorted(slot, ancestors, sums);
    } else if (slots_ <= kChunk || (sizeof(T) == 8 && width < 16)) {
      zero(sums, 0, count_, threads_);
      add_each(slot, ancestors, 0, slots_, sums);
    } else if (width < 16) {
      add_in_double(grads, ancestors, sums);
    } else {
      const auto [sorted, origins] = sort(ancestors);
      add_sorted([=, origins = origins](Index j) PRL_BODY { return slot(origins[j]); }, sorted, sums);
    }
    return true;
  }

 private:
  void zero(T* sums, Index from, Index to, int threads) const {
    for_ranges(to - from, 1 + width_ / 8, threads, [&](Index begin, Index end) {
      if (width_ == stride_) return fill(sums + (from + begin) * stride_, (end - begin) * width_, 0);
      for (Index k = from + begin; k < from + end; ++k) fill(sums + k * stride_, width_, 0);
    });
  }

  template <class Slot>
  void add_each(Slot slot, const Index* ancestors, Index begin, Index end, T* sums) const {
    const Index width = width_, stride = stride_;
    if (width == 1) {
      for (Index j = begin; j < end; ++j) sums[ancestors[j]] += *slot(j);
    } else {
      for (Index j = begin; j < end; ++j) add(sums + ancestors[j] * stride, slot(j), width);
    }
  }

  // A scan over the lanes that adds up runs of equal ancestors.
  template <int Step = 1>
  PRL_INLINE static Doubles scan_runs(Doubles values, Indices ancestors) {
    if constexpr (Step == kLanes<double>) {
      return values;
    } else {
      const auto same = shift_in<Step>(ancestors, ancestors) == ancestors;
      return scan_runs<2 * Step>(same ? values + shift_in<Step>(Doubles{}, values) : values, ancestors);
    }
  }

  // For particles of one element: each slot stores the sum of its run so far, and the last store stands.
  static void add_scalar_runs(const T* grads, const Index* ancestors, Index size, T* sums) {
    alignas(64) T running[kChunk];
    Doubles carry{};
    Indices previous{};
    for_vectors<double>(size, [&](Index j, auto lanes) PRL_BODY {
      const Indices own = load(ancestors + j, lanes);
      Doubles values;
      if constexpr (std::is_same_v<decltype(lanes), Whole>) {
        values = load_as<double>(grads + j);
      } else {
        values = generate<double>([&](int i) PRL_BODY { return grads[j + std::min(i, lanes - 1)]; });
      }
      values = scan_runs(values, own);
      values = own == previous ? values + carry : values;
      store_as(running + j, values);
      carry = splat_last(values), previous = splat_last(own);
    });
    for (Index j = 0; j < size; ++j) sums[scalar(ancestors[j])] = running[j];
  }

  // Adds at most kChunk slots with sorted ancestors to sums that are still zero. A narrow particle's sum
  // stays in a register, and a mask rather than a branch restarts it.
  template <class Slot>
  void add_runs(Slot slot, const Index* ancestors, Index begin, Index end, T* sums) const {
    const Index width = width_;
    if (width > kLanes<T>) return add_each(slot, ancestors, begin, end, sums);
    if (width == 1) return add_scalar_runs(slot(begin), ancestors + begin, end - begin, sums);
    for_vectors<T>(width, [=](Index, auto lanes) PRL_BODY {
      Vector<T> sum{};
      Index previous = -1;
      for (Index j = begin; j < end; previous = ancestors[j++]) {
        sum = (Vector<T>)((Indices)sum & -Index(ancestors[j] == previous)) + load(slot(j), lanes);
        store(sums + ancestors[j] * width, sum, lanes);
      }
    });
  }

  // A chunk of slots owns the particles above the previous chunk's last ancestor, up to its own. Slots that
  // continue the previous chunk's run go to the chunk's carry, which is added afterwards.
  template <class Slot>
  void add_sorted(Slot slot, const Index* ancestors, T* sums) {
    const Index width = width_, chunk = std::clamp<Index>(32 * kChunk / stride_, 64, kChunk);
    if (slots_ <= chunk) {
      zero(sums, 0, count_, threads_);
      return add_runs(slot, ancestors, 0, slots_, sums);
    }
    const Index chunks = ceil_div(slots_, chunk);
    const auto owned = [&](Index c) {
      return c == 0 ? 0 : c == chunks ? count_ : ancestors[c * chunk - 1] + 1;
    };
    const auto is_sparse = [&](Index c) { return owned(c + 1) - owned(c) > 16 * chunk; };
    for (Index c = 0; c < chunks; ++c) {
      if (is_sparse(c)) zero(sums, owned(c), owned(c + 1), threads_);
    }
    T* const carries = carries_.reserve(chunks * width);
    for_ranges(chunks, chunk * (3 + width / 4), threads_, [&](Index first, Index last) {
      for (Index c = first; c < last; ++c) {
        const Index begin = c * chunk, end = std::min(slots_, begin + chunk);
        const Index own = std::lower_bound(ancestors + begin, ancestors + end, owned(c)) - ancestors;
        T* carry = carries + c * width;
        if (width <= kLanes<T>) {
          Vector<T> sum{};
          for_vectors<T>(width, [&](Index, auto lanes) PRL_BODY {
            for (Index j = begin; j < own; ++j) sum += load(slot(j), lanes);
            store(carry, sum, lanes);
          });
        } else {
          fill(carry, width, 0);
          for (Index j = begin; j < own; ++j) add(carry, slot(j), width);
        }
        if (!is_sparse(c)) zero(sums, owned(c), owned(c + 1), 1);
        add_runs(slot, ancestors, own, end, sums);
      }
    });

    double* const total = doubles_.reserve(width);
    for (Index c = 1; c < chunks;) {
      const Index particle = owned(c) - 1;
      T* sum = sums + particle * stride_;
      std::copy_n(sum, width, total);
      for (; c < chunks && owned(c) - 1 == particle; ++c) {
        for (Index i = 0; i < width; ++i) total[i] += carries[c * width + i];
      }
      std::copy_n(total, width, sum);
    }
  }

  // For narrow particles, one random access each beats the three of a sort. Each thread owns a range of
  // particles, and picks the slots that belong to them out of all.
  void add_in_double(const T* grads, const Index* ancestors, T* sums) {
    const Index width = width_, slots = slots_;
    double* const totals = doubles_.reserve(count_ * width);
    for_ranges(count_, width * (1 + slots / count_), threads_, [=](Index begin, Index end) {
      fill(totals + begin * width, (end - begin) * width, 0);
      for (Index first = 0; first < slots; first += kChunk) {
        Index own[kChunk], size = 0;
        for (Index j = first; j < std::min(first + kChunk, slots); ++j) {
          own[size] = j;
          size += in_range(ancestors[j] - begin, end - begin);
        }
        for (Index i = 0; i < size; ++i) {
          if (i + 16 < size) __builtin_prefetch(totals + ancestors[own[i + 16]] * width);
          double* total = totals + ancestors[own[i]] * width;
          const T* grad = grads + own[i] * width;
          total[0] += grad[0];
          for (Index c = 1; c < width; ++c) total[scalar(c)] += grad[c];
        }
      }
      std::copy(totals + begin * width, totals + end * width, sums + begin * width);
    });
  }

  // A stable counting sort: the sorted ancestors, and the slot that each came from.
  std::pair<const Index*, const Index*> sort(const Index* ancestors) {
    Index* const sorted = indices_.reserve(2 * slots_ + count_ + 1);
    Index *const origins = sorted + slots_, *const next = origins + slots_;
    fill(next, count_ + 1, 0);
    for (Index j = 0; j < slots_; ++j) ++next[ancestors[j] + 1];
    std::partial_sum(next, next + count_, next);
    for (Index j = 0; j < slots_; ++j) {
      const Index place = next[ancestors[j]]++;
      sorted[place] = ancestors[j];
      origins[place] = j;
    }
    return {sorted, origins};
  }

  const Index count_, slots_, stride_;
  const int threads_;
  Index width_ = 0;
  Scratch<T> carries_;
  Scratch<double> doubles_;
  Scratch<Index> indices_;
};

template <class T>
bool scatter_leaf(Index rows, Index count, Index num_samples, Index width, const T* grads,
                  const Index* ancestors, T* sums, int threads) {
  std::atomic<bool> valid = true;
  if (std::max({count, num_samples, width}) <= 16) {  // choosing a method would take longer than the row
    for_ranges(rows, 4 * num_samples + count, threads, [=, &valid](Index begin, Index end) {
      fill(sums + begin * count * width, (end - begin) * count * width, 0);
      for (Index r = begin; r < end; ++r) {
        for (Index j = r * num_samples; j < (r + 1) * num_samples; ++j) {
          if (!in_range(ancestors[j], count)) return void(valid = false);
          add(sums + (r * count + ancestors[j]) * width, grads + j * width, width);
        }
      }
    });
    return valid;
  }
  // Very wide particles are cut into bands of columns, which threads share as they do rows.
  constexpr Index kBand = 4096;
  const Index bands = std::max<Index>(width / kBand, 1), band = width / bands;
  const Index cycles = 40 + num_samples * 3 + (count + num_samples) * band / 8;
  for_rows(rows * bands, cycles, threads, [&](Index begin, Index end, int row_threads) {
    Scatter<T> scatter(count, num_samples, width, row_threads);
    for (Index task = begin; task < end; ++task) {
      const Index r = bands == 1 ? task : task / bands, b = task - r * bands, column = b * band;
      if (!scatter(grads + r * num_samples * width + column, ancestors + r * num_samples,
                   sums + r * count * width + column, b == bands - 1 ? width - column : band)) {
        valid = false;
      }
    }
  });
  return valid;
}

}  // namespace

bool gather(Index slots, Index count, Index num_samples, Address ancestors, const Leaves& leaves,
            int threads) {
  return slots == 0 || std::all_of(leaves.begin(), leaves.end(), [&](const auto& leaf) {
           const auto [source, result, result_bytes, element_bytes] = leaf;
           const Index bytes = result_bytes / slots, *indices = at<Index>(ancestors);
           if (bytes == 0) return inspect(indices, slots, count, threads).valid;
           return copiers_for(bytes).first(slots, count, num_samples, bytes, at<char>(source), indices,
                                           at<char>(result), threads);
         });
}

void gather_in_place(const Axes& axes, Index per_row, Index count, Index stride, Index bytes,
                     Address ancestors, Address particles, int threads) {
  Index slots = count;
  for (const auto& axis : axes) slots *= axis.first;
  const auto copier = copiers_for(bytes).second;
  for_ranges(slots, 2 + bytes / 32, threads, [&](Index begin, Index end) {
    for (Index part = begin / count; part * count < end; ++part) {
      Index offset = 0, rest = part;
      for (auto axis = axes.rbegin(); axis != axes.rend(); rest /= axis++->first) {
        offset += rest % axis->first * axis->second;
      }
      copier(at<char>(particles, offset), stride, bytes, at<Index>(ancestors, part / per_row * count),
             std::max<Index>(begin - part * count, 0), std::min(end - part * count, count));
    }
  });
}

bool gather_backward(Index rows, Index count, Index num_samples, Address ancestors, const Leaves& leaves,
                     int threads) {
  return std::all_of(leaves.begin(), leaves.end(), [&](const auto& leaf) {
    const Address source = std::get<0>(leaf), result = std::get<1>(leaf);
    const Index result_bytes = std::get<2>(leaf);
    return result_bytes == 0 || with_precision(std::get<3>(leaf) == 8, [&](auto zero) {
             using T = decltype(zero);
             const Index width = result_bytes / sizeof(T) / (rows * count);
             return scatter_leaf(rows, count, num_samples, width, at<T>(source), at<Index>(ancestors),
                                 at<T>(result), threads);
           });
  });
}

}  // namespace prl::PRL_ISA
