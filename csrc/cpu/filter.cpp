// Runs a compiled filter over a whole series, and then back along its genealogy for the gradient.
//
// Particles lie in columns, one for each of their numbers. Resampling only chooses ancestors: the next step
// gathers each block as it comes to it. Log-weights are not normalised between steps either, so the
// likelihood needs a logarithm only where the filter resamples.
#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <stdexcept>

#include "cpu/machine.h"
#include "cpu/resample.h"

namespace prl::PRL_ISA {
namespace {

// The addresses of a `State`'s arrays, any of which may be 0.
struct Record {
  Record(const std::vector<Address>& addresses, std::size_t leaves) {
    if (addresses.empty()) return;
    if (addresses.size() != 7 + 2 * leaves) throw std::invalid_argument("a record has the wrong length");
    const Address* given = addresses.data();
    std::tie(log_likelihood, died_at, ess, log_weights, filtered_log_weights, ancestors, parents) =
        std::tie(given[0], given[1], given[2], given[3], given[4], given[5], given[6]);
    particles = given + 7, filtered_particles = particles + leaves;
  }

  Address log_likelihood = 0, died_at = 0, ess = 0, log_weights = 0, filtered_log_weights = 0, ancestors = 0,
          parents = 0;
  const Address *particles = nullptr, *filtered_particles = nullptr;
};

// Dead particles hold NaN and infinities, which no integer can.
template <class To, class From>
PRL_INLINE To convert(From value) {
  if constexpr (std::is_floating_point_v<To>) return To(value);
  if constexpr (sizeof(To) == 1) return value > 0 && value < 256 ? To(value) : To{};
  return std::abs(value) < From(0x1p62) ? To(value) : To{};
}

// About how many cycles a program takes for a particle.
double cycles_of(const Program& program) {
  double cycles = 0.5;
  for (const Instruction& instruction : program.code[kParticleLevel]) {
    const Operation operation = instruction.operation;
    const bool rejects = operation >= Operation::binomial && operation <= Operation::gamma;
    cycles += rejects ? 15 : operation >= Operation::sqrt ? 0.6 : 0.1;
  }
  return cycles;
}

// Runs filters one after another, each on `threads`.
template <class T>
class Filter {
 public:
  // `poll` is called now and then, and says whether to go on.
  Filter(const FilterPlan& plan, const FilterCall& call, int threads, std::function<bool()> poll)
      : plan_(plan),
        call_(call),
        start_(call.start, plan.start_leaves.size()),
        last_(call.last, plan.leaves.size()),
        every_(call.every, plan.leaves.size()),
        count_(call.count),
        stride_(padded(count_) + 2 * kLanes<T> +
                (count_ > 512 ? 80 : 0)),  // columns must not alias in caches
        frame_((plan.made + 1) * stride_),
        keeps_tape_(call.gradients),
        prefetches_(plan.columns > 2 && frame_ * sizeof(T) > 1 << 20),
        row_(count_),
        parts_(int(std::min<Index>(threads, row_.tiles))),
        resampler_(count_, count_, call.method, draw_, parts_),
        poll_(std::move(poll)),
        workers_(parts_) {
    const Index frames = keeps_tape_ ? call.steps + 1 : 2;
    if (double(frames) * frame_ > 0x1p56) throw std::bad_alloc();
    frames_ = reserve_aligned(frame_memory_, frames * frame_);
    log_weights_ = reserve_aligned(weight_memory_, stride_);
    fill(log_weights_, stride_, 0);
    lineage_ = reserve_aligned(lineage_memory_, frames * padded(count_));
    if (keeps_tape_) parents_of_.resize(call.steps);
    steps_between_polls_ = 1 + Index(1e8 / (count_ * cycles_of(plan.stages.back().advance) + 200));
  }

  // Returns false if it was told to stop.
  bool run(Index filter) {
    begin(filter);
    for (Index step = 0; step < call_.steps; ++step) {
      if (++steps_since_poll_ >= steps_between_polls_ && (steps_since_poll_ = 0, !poll_())) return false;
      const Stage& stage = seek(step);
      T* const old = current_;
      if (stage.look_ahead) {
        if (const bool pauses = sweep(kLookAhead, old, old + plan_.made * stride_); !pauses) resample(step);
      }
      parents_ = ancestors_;
      if (keeps_tape_) parents_of_[step] = parents_;
      if (keeps_tape_ || ancestors_) current_ = keeps_tape_ || old == frames_ ? old + frame_ : frames_;
      const bool pauses = sweep(kAdvance, old, current_);
      ess_ = sizeof(T) == 4 ? float(row_.ess()) : row_.ess();
      if (died_at_ < 0 && !row_.is_good()) died_at_ = call_.time + step;
      // An auxiliary filter resamples only once it has seen the next observation.
      if (!pauses && !call_.auxiliary) resample(step);
      if (every_.particles) record(every_, step * plan_.filters + filter, step);
    }
    if (last_.particles) record(last_, filter, call_.steps - 1);
    at<double>(call_.log_likelihood)[filter] = log_likelihood();
    if (keeps_tape_ && row_.is_good()) differentiate();
    return true;
  }

  Fault fault() const {
    Fault first;
    for (const Worker& worker : workers_) {
      for (const auto& machine : worker.machines) first.merge(machine.second.fault);
    }
    return first;
  }

 private:
  enum Role { kAdvance, kLookAhead, kBackward };

  struct Worker {
    std::map<const Program*, Machine<T>> machines;
    alignas(64) T increments[kTile];
  };

  // The particles before a step, on a tape.
  T* frame(Index step) const { return frames_ + step * frame_; }

  // Of an input in its frame. The favour has the last column, after the draws that the tape keeps.
  Index offset_of(int input) const { return (input < plan_.columns ? input : plan_.made) * stride_; }

  const Stage& seek(Index step) {
    const Index last = Index(plan_.stages.size()) - 1;
    place_.step = step, place_.begin = std::min(step, last),
    place_.stop = step < last ? step + 1 : call_.steps;
    return plan_.stages[place_.begin];
  }

  Machine<T>& machine(int part, Role role) {
    const Stage& stage = plan_.stages[place_.begin];
    const Program& program = role == kAdvance     ? stage.advance
                             : role == kLookAhead ? *stage.look_ahead
                                                  : *stage.backward;
    Machine<T>& found = workers_[part].machines.try_emplace(&program, program, plan_, call_).first->second;
    found.seek(place_);
    return found;
  }

  void begin(Index filter) {
    place_.filter = filter;
    stream_ = filter_stream(call_, filter);
    current_ = frames_;
    ancestors_ = nullptr, equal_ = !start_.particles, died_at_ = -1, log_scale_ = -log_count_;
    if (equal_) return;
    for_columns(plan_.start_leaves, start_.particles, filter, [&](const auto* from, Index width, int column) {
      T* const to = frame(0) + column * stride_;
      for (Index k = 0; k < count_; ++k) to[k] = T(from[k * width]);
      std::fill(to + count_, to + stride_, 0);
    });
    with_precision(plan_.weights == kDouble, [&](auto zero) {
      std::copy_n(at<decltype(zero)>(start_.log_weights, filter * count_), count_, log_weights_);
    });
    row_.weigh(log_weights_, parts_);
    log_scale_ = row_.is_good() ? at<double>(start_.log_likelihood)[filter] - row_.log_total() : 0;
    died_at_ = at<Index>(start_.died_at)[filter];
  }

  // Calls use(the first particle's element, the leaf's width, the column) for each column of one filter.
  template <class Use>
  void for_columns(const std::vector<FilterPlan::Array>& leaves, const Address* addresses, Index row,
                   Use use) {
    int column = 0;
    for (const auto& leaf : leaves) {
      const Index width = leaf.second;
      if (const Address address = *addresses++) {
        with_element(leaf.first, [&](auto zero) {
          for (int i = 0; i < width; ++i)
            use(at<decltype(zero)>(address, row * count_ * width + i), width, column + i);
        });
      }
      column += int(width);
    }
  }

  // Runs a program on all particles, and adds its last output to their weights. Returns whether it pauses.
  bool sweep(Role role, T* from, T* to) {
    bool pauses = false;
    for_parts(parts_, [&](int part) {
      Machine<T>& code = machine(part, role);
      if (part == 0) pauses = code.pauses();
      const int kept = code.program.outputs - 1;
      T* const increments = workers_[part].increments;
      for (Index t = row_.tiles * part / parts_; t < row_.tiles * (part + 1) / parts_; ++t) {
        for (int offset = 0, size = row_.size(t); offset < size; offset += code.block) {
          const Index first = t * kTile + offset;
          const int count = std::min(code.block, size - offset);
          if (ancestors_) {
            gather(code, from, ancestors_ + first, count);
          } else {
            for (const int column : code.program.read)
              code.set_input(column, from + offset_of(column) + first);
          }
          for (int column = 0; column < kept; ++column)
            code.set_output(column, to + column * stride_ + first);
          code.set_output(kept, increments + offset);
          const T* const log_weights = equal_ ? nullptr : log_weights_ + first;
          if (const Index next = first + code.block; prefetches_ && next + code.block <= count_) {
            const T *reads = from + (ancestors_ ? ancestors_[next] : next), *writes = to + next;
            code.run(first, count, log_weights, plan_.columns, [&](int column) PRL_BODY {
              for (Index i = column * stride_, end = i + code.block; i < end; i += 64 / sizeof(T)) {
                __builtin_prefetch(reads + i, 0, 2);
                if (from != to) __builtin_prefetch(writes + i, 0, 2);
              }
            });
          } else {
            code.run(first, count, log_weights);
          }
        }
        row_.add_to_tile(t, log_weights_, increments, equal_);
      }
    });
    row_.finish(log_weights_);
    log_scale_ += row_.base + row_.top;
    ancestors_ = nullptr, equal_ = false;
    return pauses;
  }

  // Sorted ancestors lie close together, so a vector of them mostly comes from two vectors of a column.
  void gather(Machine<T>& code, const T* from, const Index* ancestors, int count) const {
    using Offset = std::make_signed_t<Unsigned<T>>;
    constexpr int kWindow = 2 * kLanes<T>;
    const std::vector<int>& columns = code.program.read;
    if (call_.method > kMultinomialSorted || kLanes<T> < 8 || count_ > INT32_MAX) {
      for (const int column : columns)
        pick(from + offset_of(column), ancestors, count, code.own_input(column));
      return;
    }
    T* inputs = nullptr;
    for (const int column : columns) inputs = code.own_input(column) - Index(column) * code.block;
    const Index block = code.block;
    for (int i = 0; i < count; i += kLanes<T>) {
      const Vector<Offset> wanted = load_as<Offset>(ancestors + i);
      for (int done = 0;;) {
        const Index low = ancestors[i + done];
        const Vector<Offset> offsets = wanted - Offset(low);
        for (const int column : columns) {
          const T* window = from + offset_of(column) + low;
          T* const out = inputs + column * block + i;
          const Vector<T> found = permute(load(window), load(window + kLanes<T>), offsets);
          store(out, done == 0 ? found : offsets < 0 ? load(out) : found);
        }
        if (ancestors[i + kLanes<T> - 1] < low + kWindow) break;
        done = -int(sum_lanes(offsets < kWindow));
      }
    }
  }

  static void pick(const T* column, const Index* indices, int count, T* to) {
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) to[i] = column[scalar(indices[i])];
  }

  // Chooses the ancestors for the next sweep, if the weights call for it.
  void resample(Index step) {
    const double threshold = call_.thresholds ? at<double>(call_.thresholds)[place_.filter] : call_.threshold;
    if (!needs_resampling(row_.ess(), threshold, count_)) return;
    seed_ = Index(draw_stream(stream_, call_.time + step, 0));
    ancestors_ = lineage_ + (keeps_tape_ ? step : step % 2) * padded(count_);
    resampler_(row_, 0, ancestors_);
    std::fill(ancestors_ + count_, ancestors_ + padded(count_), ancestors_[count_ - 1]);
    log_scale_ += row_.log_total() - log_count_;
    equal_ = true;
  }

  double log_likelihood() const { return log_scale_ + (equal_ ? log_count_ : row_.log_total()); }

  void record(const Record& to, Index row, Index step) {
    if (to.log_likelihood) at<double>(to.log_likelihood)[row] = log_likelihood();
    if (to.died_at) at<Index>(to.died_at)[row] = died_at_;
    const auto write_indices = [&](Address address, const Index* indices) {
      Index* const out = at<Index>(address, row * count_);
      if (out)
        indices ? void(std::copy_n(indices, count_, out)) : write_identity(count_, count_, out, parts_);
    };
    write_indices(to.ancestors, ancestors_);
    const bool inherits = step == 0 && start_.particles && !call_.auxiliary;
    write_indices(to.parents, inherits ? at<Index>(start_.ancestors, place_.filter * count_) : parents_);
    with_precision(plan_.weights == kDouble, [&](auto zero) {
      using Weight = decltype(zero);
      if (to.ess) at<Weight>(to.ess)[row] = ess_;
      if (Weight* const out = at<Weight>(to.filtered_log_weights, row * count_)) write_log_weights(out);
      if (Weight* const out = at<Weight>(to.log_weights, row * count_))
        equal_ ? fill(out, count_, Weight(-log_count_)) : write_log_weights(out);
    });
    write_particles(to.filtered_particles, row, current_, nullptr);
    write_particles(to.particles, row, current_, ancestors_);
  }

  template <class Weight>
  void write_log_weights(Weight* out) const {
    row_.for_normalized(row_.log_total(), parts_, [out](Index k, auto lanes, Vector<T> values) PRL_BODY {
      if constexpr (std::is_same_v<Weight, T>) {
        store(out + k, values, lanes);
      } else {
        for (int i = 0; i < lane_count<T>(lanes); ++i) out[k + i] = Weight(values[i]);
      }
    });
  }

  void write_particles(const Address* addresses, Index row, const T* from, const Index* ancestors) {
    row_.for_tiles(plan_.columns, parts_, [&](Index t) {
      constexpr Index kPiece = 256;  // all of whose columns are written while it is in the first-level cache
      for (Index begin = t * kTile, stop = begin + row_.size(t); begin < stop; begin += kPiece) {
        const Index end = std::min(begin + kPiece, stop);
        for_columns(plan_.leaves, addresses, row, [&](auto* out, Index width, int column) {
          using Out = std::decay_t<decltype(*out)>;
          const T* const values = from + column * stride_;
          if constexpr (std::is_same_v<Out, T>) {
            if (width == 1 && !ancestors) return void(std::copy(values + begin, values + end, out + begin));
          }
#pragma GCC unroll 2
          for (Index k = begin; k < end; ++k)
            out[k * width] = convert<Out>(values[scalar(ancestors ? ancestors[k] : k)]);
        });
      }
    });
  }

  // The gradient of the log-likelihood is the weighted mean, over the last particles, of that of the
  // log-increments along their paths. Paths merge as they go back, and so few are left for most steps.
  void differentiate() {
    const int adjoints = plan_.adjoints, columns = plan_.columns;
    T *current = reserve_aligned(path_memory_, 2 * (adjoints + 1) * stride_),
      *next = current + (adjoints + 1) * stride_;
    Index *slots = slot_memory_.reserve(3 * count_),
          *origins = slots + count_, *const merged = origins + count_;
    fill(current, (adjoints + 1) * stride_, 0);
    fill(merged, count_, 0);
    T* weights = current + adjoints * stride_;
    row_.for_normalized(row_.log_total(), 1, [=](Index k, auto, Vector<T> values) PRL_BODY {
      store(weights + k, exp(values, kNegligible<T>));
    });
    Index paths = 0;
    for (Index k = 0; k < count_; ++k) {
      slots[paths] = k, weights[paths] = weights[k];
      paths += weights[k] > 0;
    }

    bool is_seen = false;
    for (Index step = call_.steps - 1; step >= 0; --step) {
      const int kept = seek(step).advance.outputs - 1;
      Machine<T>& code = machine(0, kBackward);
      const Index* const parents = parents_of_[step];
      for (Index i = 0; parents && i < paths; ++i) origins[i] = parents[scalar(slots[i])];
      const Index* const old = parents ? origins : slots;
      // After the last observation the scores are pure noise, and the adjoints are 0.
      is_seen |= !code.pauses();
      if (!is_seen) fill(next, adjoints * stride_, 0);
      for (Index first = 0; is_seen && first < paths; first += code.block) {
        const int count = int(std::min<Index>(code.block, paths - first));
        for (const int input : code.program.read) {
          if (input < columns) {
            pick(frame(step) + input * stride_, old + first, count, code.own_input(input));
          } else if (input < columns + kept) {
            pick(frame(step + 1) + (input - columns) * stride_, slots + first, count, code.own_input(input));
          } else {
            code.set_input(input, current + (input - columns - kept) * stride_ + first);
          }
        }
        for (int column = 0; column < adjoints; ++column)
          code.set_output(column, next + column * stride_ + first);
        code.run(first, count, nullptr);
      }
      std::copy_n(current + adjoints * stride_, paths, next + adjoints * stride_);
      if (parents) {
        paths = merge(origins, paths, merged, next, slots, current);
      } else {
        std::swap(current, next);
      }
    }
  }

  // Adds up the paths that have one origin. `position` is scratch memory whose values are below `count_`.
  Index merge(Index* origins, Index paths, Index* position, const T* from, Index* slots, T* to) const {
    Index distinct = 0;
    for (Index i = 0; i < paths; ++i) {
      const Index origin = origins[i], seen = position[origin];
      slots[distinct] = origin;
      const bool is_new = (seen >= distinct) | (slots[seen] != origin);
      origins[i] = position[origin] = is_new ? distinct : seen;
      distinct += is_new;
    }
    for (int column = 0; column <= plan_.adjoints; ++column, from += stride_, to += stride_) {
      fill(to, padded(distinct), 0);
      for (Index i = 0; i < paths; ++i) to[origins[i]] += from[i];
    }
    return distinct;
  }

  const FilterPlan& plan_;
  const FilterCall& call_;
  const Record start_, last_, every_;
  const Index count_, stride_, frame_;
  const bool keeps_tape_;
  const bool prefetches_;  // the processor itself follows only a few columns through memory
  const double log_count_ = std::log(double(count_));
  Index seed_ = 0;
  const Draw draw_{reinterpret_cast<Address>(&seed_), false, 1};
  Row<T> row_;
  const int parts_;
  Resampler<T> resampler_;
  const std::function<bool()> poll_;
  std::vector<Worker> workers_;
  Scratch<T> frame_memory_, weight_memory_, path_memory_;
  Scratch<Index> lineage_memory_, slot_memory_;
  T *frames_, *log_weights_;
  Index* lineage_;
  std::vector<const Index*> parents_of_;
  Index steps_between_polls_, steps_since_poll_ = 0;

  // The filter at hand. Its likelihood is exp(log_scale_) times the sum of its weights.
  Place place_{};
  std::uint64_t stream_ = 0;
  T* current_ =
      nullptr;  // its particles. Without a tape they move in place, or to the other frame if resampled
  Index *ancestors_ = nullptr, *parents_ = nullptr;  // null for the identity
  bool equal_ = true;                                // all weights are 1, whatever `log_weights_` holds
  double log_scale_ = 0, ess_ = 0;
  Index died_at_ = -1;
};

}  // namespace

FilterFault run_filter(const FilterPlan& plan, const FilterCall& call, void (*check_signals)()) {
  const bool starts = plan.start_leaves.empty();
  if (call.count < 1 || call.count > Index{1} << 40 || call.steps < 1 ||
      call.tables.size() != plan.tables.size() || call.start.empty() != starts ||
      bool(call.gradients) != plan.stages[0].backward.has_value() || call.method < kSystematic ||
      call.method > kResidual || (starts && plan.stages.size() == 1 && call.steps > 1)) {
    throw std::invalid_argument("a compiled filter was called with bad arguments");
  }
  Fault first;
  std::mutex mutex;
  std::atomic<bool> stopped = false;
  const double step_cycles = call.count * (2 + cycles_of(plan.stages.back().advance)) + 200;
  // Threads that share one filter meet at every step.
  const int row_threads = threads_for(Index(std::min(step_cycles, 1e15)), call.threads);
  const bool shares = plan.filters < 8 * call.threads && plan.filters % call.threads != 0 &&
                      plan.filters % call.threads < std::min<Index>(row_threads, ceil_div(call.count, kTile));
  const auto run = [&](Index begin, Index end) {
    const auto poll = [&] {
      if (begin > 0) return !stopped;  // only the caller's thread may enter Python
      try {
        check_signals();
      } catch (...) {
        stopped = true;
        throw;
      }
      return true;
    };
    with_precision(plan.wide, [&](auto zero) {
      Filter<decltype(zero)> filter(plan, call, shares ? row_threads : 1, poll);
      while (begin < end && filter.run(--end)) continue;
      const std::lock_guard lock(mutex);
      first.merge(filter.fault());
    });
  };
  for_ranges(plan.filters, Index(std::min(step_cycles * call.steps, 1e9)), shares ? 1 : call.threads, run);
  return {first.step, first.number};
}

}  // namespace prl::PRL_ISA
