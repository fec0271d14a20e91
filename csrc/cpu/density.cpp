// The log-densities and their gradients, pointwise. A backward formula takes the forward operands and then
// the gradients of the forward results.
#include "cpu/density_loop.h"

namespace prl::PRL_ISA {
namespace {

template <int Operands, int Results, int LogOf = -1>
struct Formula {
  static constexpr int kOperands = Operands, kResults = Results, kLogOf = LogOf;
};

struct Normal : Formula<3, 1, 2> {
  template <class V, class T = Lane<V>>
  PRL_INLINE static void apply(const V (&in)[4], V (&out)[1]) {
    const auto& [value, mean, std, log_std] = in;
    const V score = (value - mean) / std;
    out[0] = T(-0.5) * score * score - (log_std + T(0.91893853320467274178));  // log sqrt(2 pi)
  }
};

// With s = (value - mean) / std: d/d mean = s / std = -d/d value, and d/d std = (s^2 - 1) / std.
struct NormalBackward : Formula<4, 3> {
  template <class V>
  PRL_INLINE static void apply(const V (&in)[4], V (&out)[3]) {
    const auto& [value, mean, std, grad] = in;
    const V precision = 1 / std, score = (value - mean) * precision;
    out[1] = times(grad, score * precision);
    out[0] = -out[1];
    out[2] = times(grad, (score * score - 1) * precision);
  }
};

// -|logit| times the value's share on the unlikely side, less log(1 + exp(-|logit|)).
struct Bernoulli : Formula<2, 1> {
  template <class V, class T = Lane<V>>
  PRL_INLINE static void apply(const V (&in)[2], V (&out)[1]) {
    const auto& [value, logit] = in;
    const V below = min(logit, -logit);
    const V log_prob = times(logit > 0 ? 1 - value : value, below) - log1p_unit(exp(below));
    out[0] = min(value, 1 - value) >= 0 ? log_prob : splat(kNan<T>);
  }
};

// d/d value = logit, and d/d logit = value - sigmoid(logit).
struct BernoulliBackward : Formula<3, 2> {
  template <class V>
  PRL_INLINE static void apply(const V (&in)[3], V (&out)[2]) {
    const auto& [value, logit, grad] = in;
    const V odds = exp(min(logit, -logit)), tail = odds / (1 + odds);
    out[0] = times(grad, logit);
    out[1] = times(grad, logit > 0 ? (value - 1) + tail : value - tail);
  }
};

struct Proposal : Formula<5, 2> {
  template <class V, class T = Lane<V>>
  PRL_INLINE static void apply(const V (&in)[5], V (&out)[2]) {
    const auto& [q_mean, q_std, p_mean, p_std, noise] = in;
    const V score = (q_mean - p_mean + q_std * noise) / p_std, ratio = q_std / p_std;
    const auto ordinary = (p_std > 0) & (ratio >= std::numeric_limits<T>::min()) & (ratio < kInfinity<T>);
    V log_ratio = log_normal(ratio);
    if (__builtin_expect(negative_lanes(~ordinary), 0))
      log_ratio = ordinary ? log_ratio : log(q_std) - log(p_std);
    out[0] = T(0.5) * (noise - score) * (noise + score) + log_ratio;
    out[1] = q_mean + q_std * noise;
  }
};

// log q(z) is -noise^2 / 2 - log q_std plus a constant, and log p(z) is a normal density at the sample.
struct ProposalBackward : Formula<7, 5> {
  template <class V>
  PRL_INLINE static void apply(const V (&in)[7], V (&out)[5]) {
    const auto& [q_mean, q_std, p_mean, p_std, noise, grad, grad_sample] = in;
    const V of_p[] = {q_std * noise, p_mean - q_mean, p_std, grad};
    V through_p[3];
    NormalBackward::apply(of_p, through_p);
    const V total = grad_sample + through_p[0];
    out[0] = total;
    out[1] = times(total, noise) + times(grad, 1 / q_std);
    out[2] = through_p[1];
    out[3] = through_p[2];
    out[4] = times(total, q_std) + times(grad, noise);
  }
};

}  // namespace

void density(const DensityPlan& plan, const std::vector<Address>& operands,
             const std::vector<Address>& results, int threads) {
  with_precision(plan.wide, [&](auto zero) {
    using T = decltype(zero);
    static constexpr decltype(&run_loop<T, Normal>) kRunners[][2] = {
        {run_loop<T, Normal>, run_loop<T, NormalBackward>},
        {run_loop<T, Bernoulli>, run_loop<T, BernoulliBackward>},
        {run_loop<T, Proposal>, run_loop<T, ProposalBackward>},
    };
    for (const DensityLoop& loop : plan.loops) {
      kRunners[plan.kind][plan.backward](loop, operands.data(), results.data(), threads);
    }
  });
}

}  // namespace prl::PRL_ISA
