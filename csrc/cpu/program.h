// A model's step as a program over the scalars of one particle, and a whole filter made of such programs.
// `particlerl/smc/compiled/` writes them. Their constructors check every index, so any that they accept is
// safe to run.
#pragma once

#include <array>
#include <optional>
#include <tuple>
#include <vector>

#include "common/portable.h"

namespace prl {

// X(name, how many operands, the result for vectors a to e). Truth is 1 and falsehood 0. Of five
// operands, b and d are not uniform.
#define PRL_POINTWISE(X)                    \
  X(copy, 1, a)                             \
  X(add, 2, a + b)                          \
  X(sub, 2, a - b)                          \
  X(mul, 2, (a * b))                        \
  X(div, 2, a / b)                          \
  X(mul_add, 3, (a * b) + c)                \
  X(mul_sub, 3, (a * b) - c)                \
  X(sub_mul, 3, c - a * b)                  \
  X(add_add, 3, a + b + c)                  \
  X(dot_add, 5, (a * b) + ((c * d) + e))    \
  X(sub_dot, 5, e - c * d - a * b)          \
  X(times, 2, times(a, b))                  \
  X(times_add, 3, a == 0 ? c : (a * b) + c) \
  X(neg, 1, -a)                             \
  X(abs, 1, magnitude(a))                   \
  X(maximum, 2, a != a ? a : max(a, b))     \
  X(minimum, 2, a != a ? a : min(a, b))     \
  X(lt, 2, truth(a < b))                    \
  X(le, 2, truth(a <= b))                   \
  X(eq, 2, truth(a == b))                   \
  X(ne, 2, truth(a != b))                   \
  X(where, 3, a != 0 ? b : c)               \
  X(round, 1, nearest(a))                   \
  X(floor, 1, round_down(a))                \
  X(sqrt, 1, sqrt(a))                       \
  X(exp, 1, exp_any(a))                     \
  X(expm1, 1, expm1(a))                     \
  X(log, 1, log_any(a))                     \
  X(log1p, 1, log1p(a))                     \
  X(pow, 2, pow(a, b))                      \
  X(tanh, 1, tanh(a))                       \
  X(sin, 1, sine<false>(a))                 \
  X(cos, 1, sine<true>(a))                  \
  X(atan2, 2, atan2(a, b))                  \
  X(lgamma, 1, lgamma(a))                   \
  X(erf, 1, by_lane(a, a, kErf))            \
  X(erfc, 1, by_lane(a, a, kErfc))          \
  X(erfinv, 1, by_lane(a, a, kInverseErf))

// X(name). `immediate` numbers a draw, a site or a fault.
#define PRL_SPECIAL(X)                                              \
  X(time)       /* t */                                             \
  X(position)   /* the step's index among the observations */       \
  X(particle)   /* the particle's index */                          \
  X(uniform)    /* in (0, 1) */                                     \
  X(normal)     /* standard */                                      \
  X(binomial)   /* of count a and probability b */                  \
  X(poisson)    /* of rate a */                                     \
  X(gamma)      /* of concentration a */                            \
  X(load)       /* element a of a site */                           \
  X(accumulate) /* adds b to the gradient of element a of a site */ \
  X(check)      /* a fault, unless |a| < b or the particle is dead, or dies of its last output */

#define PRL_ENUMERATE(name, ...) name,
enum class Operation : int { PRL_POINTWISE(PRL_ENUMERATE) PRL_SPECIAL(PRL_ENUMERATE) kCount };
#undef PRL_ENUMERATE

extern const std::vector<const char*> kOperationNames;

struct Instruction {
  Operation operation;
  int result, a, b, c, d, e, immediate;
};

// Code runs once a filter, once a step with a lane for each step, or with a lane for each particle.
enum Level : int { kFilterLevel, kStepLevel, kParticleLevel, kLevels };

// Slots are numbered in this order: inputs, outputs and registers, with a lane for each particle; series,
// with a lane for each step; and uniforms, whose lanes are equal. The first uniforms are the constants.
// The `wide` slots hold doubles even in a filter of floats. An instruction works in the type of its result,
// and only `copy` converts.
struct Program {
  using Code = std::vector<std::array<int, 8>>;
  Program(const std::array<int, 5>& slots, const std::vector<int>& wide, std::vector<double> constants,
          const std::array<Code, kLevels>& code, std::vector<std::pair<int, int>> broadcasts, int pause);

  int inputs, outputs, first_series, first_uniform, slots;
  std::vector<char> is_wide;  // for each slot
  std::vector<double> constants;
  std::array<std::vector<Instruction>, kLevels> code;
  std::vector<std::pair<int, int>> broadcasts;  // each step copies its lane of a series to a uniform
  int pause;                                    // the uniform that is true if the step must not resample
  std::vector<int> read;                        // the inputs that the code uses
};

// One kind of step. A particle is `columns` numbers.
struct Stage {
  // From a particle, and its favour if there is a look-ahead, to the new particle, the draws that `backward`
  // needs, and the log-increment. With no inputs, it starts the filter. The new particle may lie where the
  // old one does.
  Program advance;
  // From a particle to its favour, twice: to keep, and as a log-increment.
  std::optional<Program> look_ahead;
  // From the old particle, what `advance` made of it, the adjoints of the new one's differentiable columns
  // and the weight of its descendants, to the adjoints of the old one.
  std::optional<Program> backward;
};

enum Element : int { kFloat, kDouble, kInt64, kByte };

// Calls body with a zero of the element's type.
template <class Body>
PRL_INLINE void with_element(int element, Body body) {
  element == kFloat    ? body(0.0f)
  : element == kDouble ? body(0.0)
  : element == kInt64  ? body(Index{})
                       : body(std::uint8_t{});
}

// Element i for filter f is element starts[f] + i stride of a table. There may be one start for all.
struct Site {
  int table;
  Index size, stride;
  std::vector<Index> starts;
  Index gradient;  // where its elements lie in a filter's row of gradients, or -1
};

// Step i of a call runs stage i, or the last.
struct FilterPlan {
  using Array = std::pair<int, Index>;  // an `Element`, and how many: in a table, or in a leaf's event
  FilterPlan(bool wide, Index filters, std::vector<Stage> stages, std::vector<Array> tables,
             std::vector<Site> sites, std::vector<Array> start_leaves, std::vector<Array> leaves,
             int weights);

  bool wide;
  Index filters;
  std::vector<Stage> stages;
  std::vector<Array> tables;
  std::vector<Site> sites;
  std::vector<Array> start_leaves, leaves;
  int weights;                              // the `Element` of log-weights and the ESS
  int columns = 0, made = 0, adjoints = 0;  // `made` counts the most that a step keeps of one particle
  Index gradients = 0;
};

}  // namespace prl
