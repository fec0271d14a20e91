// The interpreter. It applies each instruction to a block of particles before it looks at the next, so that
// decoding costs little, and keeps the block's registers in the first-level cache.
#pragma once

#include "common/random.h"
#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/program.h"
#include "cpu/simd.h"

namespace prl::PRL_ISA {

// Normal draws come this many at a time, so arrays of particles are padded to a multiple of it.
constexpr int kGroup = 32;

PRL_INLINE constexpr Index padded(Index count) { return ceil_div(count, kGroup) * kGroup; }

// An uninitialised array that starts on a cache line.
template <class T>
PRL_INLINE T* reserve_aligned(Scratch<T>& scratch, Index size) {
  T* const data = scratch.reserve(size + 64 / sizeof(T));
  return data + -reinterpret_cast<Address>(data) % 64 / sizeof(T);
}

// Where in a call a machine is to work.
struct Place {
  Index filter;
  Index step, stop;  // the step, and the first after it that runs another program, counted from the call's
  Index begin;       // the first step that runs this one
};

// A failed `check`.
struct Fault {
  Index step = -1;
  int number = 0;

  void merge(Fault other) {
    if (other.step >= 0 && (step < 0 || std::tie(other.step, other.number) < std::tie(step, number)))
      *this = other;
  }
};

// One pointwise operation, on arrays of the type that it was made for.
using Loop = void (*)(void* const* slots, const Instruction& instruction, Index count);

// Runs one program on one thread.
template <class T>
class Machine {
 public:
  Machine(const Program& program, const FilterPlan& plan, const FilterCall& call);

  // Brings the uniforms up to date.
  PRL_INLINE void seek(const Place& place) {
    if (place.filter != filter_ || place.step < span_begin_ || place.step >= span_end_) start_span(place);
    step_ = place.step;
    for (const auto& [from, to] : program.broadcasts) {
      const Index lane = step_ - span_begin_;
      program.is_wide[to] ? store(slot<double>(to), splat(slot<double>(from)[lane]))
                          : store(slot<T>(to), splat(slot<T>(from)[lane]));
    }
  }

  // Runs the particles' code on `count` of them, at most `block`. Inputs and outputs must be in place.
  // Checks pass for the particles that `log_weights` says are dead, if it is given.
  void run(Index first, int count, const T* log_weights) {
    execute(kParticleLevel, first, count, log_weights);
  }

  // The same in so many pieces, before each of which it calls between(piece).
  template <class Between>
  PRL_INLINE void run(Index first, int count, const T* log_weights, int pieces, Between between) {
    const int size = int(ceil_div(Index(loops_[kParticleLevel].size()), pieces));
    for (int piece = 0; piece < pieces; ++piece) {
      between(piece);
      execute(kParticleLevel, first, count, log_weights, piece * size, (piece + 1) * size);
    }
  }

  // The machine's own array for an input, which is then read from there.
  T* own_input(int input) { return static_cast<T*>(slots_[input] = registers_ + Index(input) * block); }
  void set_input(int input, T* array) { slots_[input] = array; }
  void set_output(int output, T* array) { slots_[program.inputs + output] = array; }
  bool pauses() const { return *slot<T>(program.pause) != 0; }

  const Program& program;
  const int block;
  Fault fault;

 private:
  static constexpr int kSpan = 64;  // steps whose series are computed together

  template <class U>
  PRL_INLINE U* slot(int number) const {
    return static_cast<U*>(slots_[number]);
  }

  void start_span(const Place& place);
  void execute(Level level, Index first, int count, const T* log_weights, int begin = 0, int end = INT32_MAX);
  template <class U>
  void execute_special(const Instruction& instruction, Level level, Index first, int count,
                       const T* log_weights);

  const FilterPlan& plan_;
  const FilterCall& call_;
  Scratch<char> memory_;
  T* registers_;
  void* spread_;  // two blocks, for the parameters of a draw
  std::vector<void*> slots_;
  std::array<std::vector<Loop>, kLevels> loops_;  // for each instruction
  Index filter_ = -1, step_ = 0, span_begin_ = 0, span_end_ = 0;
  std::uint64_t stream_ = 0;
};

// The generator's state for one filter of a call. A step's states are drawn from it, and a draw's from those.
PRL_INLINE std::uint64_t filter_stream(const FilterCall& call, Index filter) {
  return random_bits(random_bits(std::uint64_t(call.seed), std::uint64_t{1}), std::uint64_t(filter));
}

// Draw 0 is that of resampling.
PRL_INLINE std::uint64_t draw_stream(std::uint64_t filter_stream, Index time, Index draw) {
  return random_bits(random_bits(filter_stream, std::uint64_t(time)), std::uint64_t(draw));
}

}  // namespace prl::PRL_ISA
