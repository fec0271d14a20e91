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
template <class T, int Uniforms, int Unrolled, class Function>
PRL_INLINE void map(void* const* slots, const Instruction& each, Index count, Function function) {
  T* const out = static_cast<T*>(slots[each.result]);
  const int numbers[] = {each.a, each.b, each.c, each.d, each.e};
  const auto operand = [&](int which) PRL_BODY {
    const T* const data = static_cast<const T*>(slots[numbers[which]]);
    return [=, first = load(data)](Index i)
               PRL_BODY { return Uniforms >> which & 1 ? first : load(data + i); };
  };
  const auto a = operand(0), b = operand(1), c = operand(2), d = operand(3), e = operand(4);
  for (Index start = 0;; start += Unrolled * kLanes<T>, count -= Unrolled * kLanes<T>) {
#pragma GCC unroll 8
    for (Index offset = 0; offset < Unrolled * kLanes<T>; offset += kLanes<T>) {
      const Index i = start + offset;
      store(out + i, function(a(i), b(i), c(i), d(i), e(i)));
      if (__builtin_expect(count <= offset + kLanes<T>, false)) return;
    }
  }
}

#define PRL_LOOP(name, operands, ...)                                                           \
  template <class T, int Uniforms>                                                              \
  void name##_loop(void* const* slots, const Instruction& each, Index count) {                  \
    using V = Vector<T>;                                                                        \
    map<T, Uniforms, (Operation::name < Operation::round ? 8 : 1)>(                             \
        slots, each, count, [](V a, V b, V c, V d, V e) PRL_BODY -> V { return __VA_ARGS__; }); \
  }
PRL_POINTWISE(PRL_LOOP)

// The operands that an operation lacks count as uniform.
constexpr int variant(int uniforms, int operands) {
  return operands == 5 ? uniforms & 0b10101 : (uniforms | 31 << operands) & 31;
}

// Null for a special operation.
template <class T, int... Uniforms>
Loop find_loop(Operation operation, int uniforms, std::integer_sequence<int, Uniforms...>) {
#define PRL_LOOPS(name, operands, ...) {name##_loop<T, variant(Uniforms, operands)>...},
  static constexpr Loop kLoops[][32] = {PRL_POINTWISE(PRL_LOOPS)};
  return operation < Operation::time ? kLoops[int(operation)][uniforms] : nullptr;
}

template <class To, class From, bool IsUniform>
void convert_loop(void* const* slots, const Instruction& each, Index count) {
  To* const out = static_cast<To*>(slots[each.result]);
  const From* const values = static_cast<const From*>(slots[each.a]);
  for (Index i = 0; i < count; i += kLanes<To>)
    store(out + i, IsUniform ? splat(To(*values)) : load_as<To>(values + i));
}

template <class T>
Loop loop_of(const Instruction& each, const Program& program) {
  int uniforms = 0;
  for (const int slot : {each.e, each.d, each.c, each.b, each.a})
    uniforms = 2 * uniforms + (slot >= program.first_uniform);
  const bool is_wide = program.is_wide[each.result];
  if (each.operation == Operation::copy && program.is_wide[each.a] != is_wide) {
    if (is_wide) return uniforms & 1 ? convert_loop<double, T, true> : convert_loop<double, T, false>;
    return uniforms & 1 ? convert_loop<T, double, true> : convert_loop<T, double, false>;
  }
  constexpr std::make_integer_sequence<int, 32> kChoices;
  return is_wide ? find_loop<double>(each.operation, uniforms, kChoices)
                 : find_loop<T>(each.operation, uniforms, kChoices);
}

}  // namespace

template <class T>
Machine<T>::Machine(const Program& program, const FilterPlan& plan, const FilterCall& call)
    : program(program),
      block(choose_block(program, sizeof(T))),
      plan_(plan),
      call_(call),
      slots_(program.slots) {
  const auto bytes = [&](int slot) -> Index {
    if (slot >= program.first_uniform) return sizeof(Vector<T>);
    return (slot < program.first_series ? block : kSpan) * (program.is_wide[slot] ? 8 : sizeof(T));
  };
  Index size = 2 * block * sizeof(double);
  for (int slot = 0; slot < program.slots; ++slot) size += bytes(slot);
  char* next = reserve_aligned(memory_, size);
  std::fill_n(next, size, 0);
  for (int slot = 0; slot < program.slots; ++slot) slots_[slot] = std::exchange(next, next + bytes(slot));
  registers_ = slot<T>(0), spread_ = next;
  int to = program.first_uniform;
  for (const double value : program.constants) {
    program.is_wide[to] ? store(slot<double>(to), splat(value)) : store(slot<T>(to), splat(T(value)));
    ++to;
  }
  for (int level = 0; level < kLevels; ++level) {
    loops_[level].reserve(program.code[level].size());
    for (const Instruction& each : program.code[level]) loops_[level].push_back(loop_of<T>(each, program));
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
void Machine<T>::execute(Level level, Index first, int count, const T* log_weights, int begin, int end) {
  void* const* const slots = slots_.data();
  const Loop* const loops = loops_[level].data();
  const Instruction* const code = program.code[level].data();
  for (Index i = begin, stop = std::min<Index>(end, loops_[level].size()); i < stop; ++i) {
    const Instruction& each = code[i];
    if (const Loop run = loops[i]) {
      run(slots, each, count);
    } else if (program.is_wide[each.result]) {
      execute_special<double>(each, level, first, count, log_weights);
    } else {
      execute_special<T>(each, level, first, count, log_weights);
    }
  }
}

template <class T>
template <class U>
void Machine<T>::execute_special(const Instruction& instruction, Level level, Index first, int count,
                                 const T* log_weights) {
  using V = Vector<U>;
  U* const out = slot<U>(instruction.result);
  const Operand<U> a{slot<U>(instruction.a), -Index(instruction.a < program.first_uniform)};
  const Operand<U> b{slot<U>(instruction.b), -Index(instruction.b < program.first_uniform)};
  const auto write = [=](auto vector) PRL_BODY {
    for (int i = 0; i < count; i += kLanes<U>) store(out + i, vector(i));
  };
  const auto count_from = [=](Index start) {
    write([=](int i) PRL_BODY { return iota<U>() + U(start + i); });
  };
  const auto stream = [&] {
    return draw_stream(stream_, call_.time + step_, Index(instruction.immediate) + 1);
  };
  const auto array = [&](Operand<U> operand, int which) -> const U* {
    if (operand.mask) return operand.data;
    U* const spread = static_cast<U*>(spread_) + which * block;
    fill(spread, padded(count), operand[0]);
    return spread;
  };
  const auto is_used = [=](int i) PRL_BODY { return iota<U>() < U(count - i); };

  switch (instruction.operation) {
    case Operation::time:
      return count_from(call_.time + span_begin_);
    case Operation::position:
      return count_from(call_.position + span_begin_);
    case Operation::particle:
      return count_from(first);
    case Operation::uniform:
      return write([=, state = stream()](int i) PRL_BODY { return open_uniforms(U{}, state, first + i); });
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
        const auto read = [&](int i) PRL_BODY { return U(table[element_of(site, a[i]) * site.stride]); };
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
      for (int i = 0; i < count; i += kLanes<U>) sum += is_used(i) ? b.vector(i) : V{};
      sums[element_of(site, a[0])] += sum_lanes(sum);
      return;
    }
    default: {
      const auto fails = [&](int i) PRL_BODY { return ~(magnitude(a.vector(i)) < b.vector(i)) & is_used(i); };
      decltype(fails(0)) failed{};
      for (int i = 0; i < count; i += kLanes<U>) failed |= fails(i);
      if (!any_lane(failed)) return;
      const bool weighs = level == kParticleLevel && program.outputs;
      const T* const increments = weighs ? slot<T>(program.inputs + program.outputs - 1) : nullptr;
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
