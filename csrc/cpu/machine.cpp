#include "cpu/machine.h"

#include "cpu/functions.h"
#include "cpu/noise.h"
#include "cpu/sample.h"

namespace prl::PRL_ISA {
namespace {

// The largest block whose registers fit the first-level cache, within limits.
int choose_block(const Program& program, int element_bytes) {
  int block = 2048 / element_bytes;
  while (block > 512 / element_bytes && Index(block) * element_bytes * program.first_series > 40 << 10)
    block /= 2;
  return block;
}

// A uniform is one vector, which a mask of 0 reads for every offset.
template <class T>
struct Operand {
  const T* data;
  Index mask;

  PRL_INLINE Vector<T> vector(Index offset) const { return load(data + (offset & mask)); }
  PRL_INLINE T operator[](Index lane) const { return data[lane & mask]; }
};

// Clamps, since a dead particle's index may be anything.
template <class T>
PRL_INLINE Index element_of(const Site& site, T index) {
  return index > 0 ? (index < T(site.size) ? std::min(Index(index), site.size - 1) : site.size - 1) : 0;
}

PRL_INLINE Floats open_uniforms(float, std::uint64_t state, Index first) {
  const auto halves = (Int32s)random_bits(state, iota<std::uint64_t>() + std::uint64_t(first / 2));
  return min(__builtin_convertvector(halves & 0x7FFFFFFF, Floats) * 0x1p-31f + 0x1p-32f, splat(1 - 0x1p-24f));
}

PRL_INLINE Doubles open_uniforms(double, std::uint64_t state, Index first) {
  return random_uniform<Doubles>(state, iota<std::uint64_t>() + std::uint64_t(first)) + 0x1p-53;
}

template <class Mask>
PRL_INLINE auto truth(Mask mask) {
  using T = std::conditional_t<sizeof(mask[0]) == 4, float, double>;
  return mask ? splat(T(1)) : Vector<T>{};
}

// Bit i of `Uniforms` says that operand i is one vector, which then stays in a register.
#define PRL_LOOP(name, operands, ...)                                                      \
  template <class T, int Uniforms>                                                         \
  void name##_loop(T* out, const T* first, const T* second, const T* third, Index count) { \
    [[maybe_unused]] Vector<T> a = load(first), b = load(second), c = load(third);         \
    for (Index i = 0;;) {                                                                  \
      store(out + i, __VA_ARGS__);                                                         \
      if ((i += kLanes<T>) >= count) return;                                               \
      if (!(Uniforms & 1)) a = load(first + i);                                            \
      if (!(Uniforms & 2)) b = load(second + i);                                           \
      if (!(Uniforms & 4)) c = load(third + i);                                            \
    }                                                                                      \
  }
PRL_POINTWISE(PRL_LOOP)

// Null for a special operation. The operands that an operation lacks count as uniform.
template <class T, int... Uniforms>
typename Machine<T>::Loop find_loop(Operation operation, int uniforms,
                                    std::integer_sequence<int, Uniforms...>) {
#define PRL_LOOPS(name, operands, ...) {name##_loop<T, (Uniforms | 7 << operands) & 7>...},
  static constexpr typename Machine<T>::Loop kLoops[][8] = {PRL_POINTWISE(PRL_LOOPS)};
  return operation < Operation::time ? kLoops[int(operation)][uniforms] : nullptr;
}

}  // namespace

template <class T>
Machine<T>::Machine(const Program& program, const FilterPlan& plan, const FilterCall& call)
    : program(program),
      block(choose_block(program, sizeof(T))),
      plan_(plan),
      call_(call),
      slots_(program.slots) {
  const auto lanes = [&](int slot) {
    return slot < program.first_series ? block : slot < program.first_uniform ? kSpan : kLanes<T>;
  };
  Index size = 2 * block;
  for (int slot = 0; slot < program.slots; ++slot) size += lanes(slot);
  spread_ = reserve_aligned(memory_, size);
  std::fill_n(spread_, size, 0);
  T* next = registers_ = spread_ + 2 * block;
  for (int slot = 0; slot < program.slots; ++slot) slots_[slot] = std::exchange(next, next + lanes(slot));
  for (std::size_t i = 0; i < program.constants.size(); ++i)
    store(slots_[program.first_uniform + i], splat(T(program.constants[i])));
  for (int level = 0; level < kLevels; ++level) {
    loops_[level].reserve(program.code[level].size());
    for (const Instruction& each : program.code[level]) {
      const int first = program.first_uniform,
                uniforms = (each.a >= first) + 2 * (each.b >= first) + 4 * (each.c >= first);
      loops_[level].push_back(find_loop<T>(each.operation, uniforms, std::make_integer_sequence<int, 8>{}));
    }
  }
}

template <class T>
void Machine<T>::start_span(const Place& place) {
  span_begin_ = place.begin + (place.step - place.begin) / kSpan * kSpan;
  span_end_ = std::min(span_begin_ + kSpan, place.stop);
  step_ = span_begin_;
  if (std::exchange(filter_, place.filter) != place.filter) {
    stream_ = filter_stream(call_, filter_);
    execute(kFilterLevel, 0, 1, nullptr);
  }
  execute(kStepLevel, 0, int(span_end_ - span_begin_), nullptr);
}

template <class T>
void Machine<T>::execute(Level level, Index first, int count, const T* log_weights) {
  T* const* const slots = slots_.data();
  const Loop* loop = loops_[level].data();
  for (const Instruction& each : program.code[level]) {
    if (const Loop run = *loop++) {
      run(slots[each.result], slots[each.a], slots[each.b], slots[each.c], count);
    } else {
      execute_special(each, level, first, count, log_weights);
    }
  }
}

template <class T>
void Machine<T>::execute_special(const Instruction& instruction, Level level, Index first, int count,
                                 const T* log_weights) {
  using V = Vector<T>;
  T* const out = slots_[instruction.result];
  const Operand<T> a{slots_[instruction.a], -Index(instruction.a < program.first_uniform)};
  const Operand<T> b{slots_[instruction.b], -Index(instruction.b < program.first_uniform)};
  const auto write = [=](auto vector) PRL_BODY {
    for (int i = 0; i < count; i += kLanes<T>) store(out + i, vector(i));
  };
  const auto count_from = [=](Index start) {
    write([=](int i) PRL_BODY { return iota<T>() + T(start + i); });
  };
  const auto stream = [&] {
    return draw_stream(stream_, call_.time + step_, Index(instruction.immediate) + 1);
  };
  const auto array = [&](Operand<T> operand, int which) -> const T* {
    if (operand.mask) return operand.data;
    fill(spread_ + which * block, padded(count), operand[0]);
    return spread_ + which * block;
  };
  const auto is_used = [=](int i) PRL_BODY { return iota<T>() < T(count - i); };

  switch (instruction.operation) {
    case Operation::time:
      return count_from(call_.time + span_begin_);
    case Operation::position:
      return count_from(call_.position + span_begin_);
    case Operation::particle:
      return count_from(first);
    case Operation::uniform:
      return write([=, state = stream()](int i) PRL_BODY { return open_uniforms(T{}, state, first + i); });
    case Operation::normal: {
      const std::uint64_t state = stream();
      for (int i = 0; i < count; i += kGroup) normal_block(state, (first + i) / kGroup, out + i);
      return;
    }
    case Operation::binomial:
      return draw_binomial(stream(), first, count, array(a, 0), array(b, 1), out);
    case Operation::poisson:
      return draw_poisson(stream(), first, count, array(a, 0), out);
    case Operation::gamma:
      return draw_gamma(stream(), first, count, array(a, 0), out);
    case Operation::load: {
      const Site& site = plan_.sites[instruction.immediate];
      return with_element(plan_.tables[site.table].first, [&](auto zero) {
        const auto* table =
            at<decltype(zero)>(call_.tables[site.table], site.starts[site.starts.size() > 1 ? filter_ : 0]);
        const auto read = [&](int i) PRL_BODY { return T(table[element_of(site, a[i]) * site.stride]); };
        if (!a.mask) return write([value = splat(read(0))](int) PRL_BODY { return value; });
        for (int i = 0; i < count; ++i) out[i] = read(i);
      });
    }
    case Operation::accumulate: {
      const Site& site = plan_.sites[instruction.immediate];
      double* const sums = at<double>(call_.gradients, filter_ * plan_.gradients + site.gradient);
      if (a.mask) {
        for (int i = 0; i < count; ++i) sums[element_of(site, a[i])] += b[i];
        return;
      }
      V sum{};
      for (int i = 0; i < count; i += kLanes<T>) sum += is_used(i) ? b.vector(i) : V{};
      sums[element_of(site, a[0])] += sum_lanes(sum);
      return;
    }
    default: {
      const auto fails = [&](int i) PRL_BODY { return ~(magnitude(a.vector(i)) < b.vector(i)) & is_used(i); };
      decltype(fails(0)) failed{};
      for (int i = 0; i < count; i += kLanes<T>) failed |= fails(i);
      if (!any_lane(failed)) return;
      const bool weighs = level == kParticleLevel && program.outputs;
      const T* const increments = weighs ? slots_[program.inputs + program.outputs - 1] : nullptr;
      for (int i = 0; i < count; ++i) {
        if (std::abs(a[i]) < b[i] || (log_weights && !(log_weights[i] > -kInfinity<T>))) continue;
        if (increments && increments[i] == -kInfinity<T>) continue;
        return fault.merge({step_ + (level == kStepLevel ? i : 0), instruction.immediate});
      }
    }
  }
}

template class Machine<float>;
template class Machine<double>;

}  // namespace prl::PRL_ISA
