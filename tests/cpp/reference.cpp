#include "reference.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <tuple>
#include <vector>

#include "support.h"

namespace gradpool {
namespace {

template <class S>
S lerp(S start, S end, double weight) {
  return weight < 0.5 ? start + S(weight) * (end - start) : end - (end - start) * (1 - S(weight));
}

template <class S>
S step(const Pass& pass, S p, S g, S (&state)[kStateSlots]) {
  const Rule& rule = *pass.rule;
  if (rule.optimizer == Optimizer::kAdamW) {
    p *= S(1 - rule.lr * rule.weight_decay);
  } else if (rule.weight_decay != 0 && rule.optimizer != Optimizer::kYogi) {
    g += S(rule.weight_decay) * p;
  }
  switch (rule.optimizer) {
    case Optimizer::kSgd: {
      if (rule.momentum == 0) return p - S(rule.lr) * g;
      S& velocity = state[0];
      velocity = pass.first_momentum ? g : S(rule.momentum) * velocity + S(1 - rule.dampening) * g;
      return p - S(rule.lr) * (rule.nesterov ? g + S(rule.momentum) * velocity : velocity);
    }
    case Optimizer::kAdagrad:
      state[0] += g * g;
      return p - S(rule.lr) * g / (std::sqrt(state[0]) + S(rule.eps));
    case Optimizer::kRmsProp: {
      auto& [square, velocity, mean] = state;
      square = S(rule.alpha) * square + S(1 - rule.alpha) * g * g;
      if (rule.centered) mean = lerp(mean, g, 1 - rule.alpha);
      const S scale = std::sqrt(rule.centered ? square - mean * mean : square) + S(rule.eps);
      if (rule.momentum == 0) return p - S(rule.lr) * g / scale;
      velocity = S(rule.momentum) * velocity + g / scale;
      return p - S(rule.lr) * velocity;
    }
    case Optimizer::kYogi: {
      auto& [mean, square, unused] = state;
      mean = S(rule.beta1) * mean + S(1 - rule.beta1) * g;
      square -= S(1 - rule.beta2) * (g * g) * S((square > g * g) - (square < g * g));
      return p - S(rule.lr) * mean / (std::sqrt(square) + S(rule.eps));
    }
    default: {
      auto& [mean, square, unused] = state;
      mean = lerp(mean, g, 1 - rule.beta1);
      square = S(rule.beta2) * square + S(1 - rule.beta2) * g * g;
      const S scale = std::sqrt(square) / S(pass.correction2) + S(rule.eps);
      return p - S(rule.lr / pass.correction1) * mean / scale;
    }
  }
}

template <class S>
S parameter(const Pass& pass, size_t i) {
  const S stored = get(pass.dtype, pass.parameter, i);
  if (!pass.master) return stored;
  const S master = element<S>(pass.master, i);
  uint16_t rounded;
  put(pass.dtype, &rounded, 0, master);
  return rounded == element<uint16_t>(pass.parameter, i) ? master : stored;
}

template <class S>
S trimmed_mean(const Pass& pass, size_t i) {
  std::vector<S> values;
  for (const Term& term : std::span(pass.terms, pass.term_count)) {
    S& value = values.emplace_back(term.data ? get(pass.dtype, term.data, i) : 0);
    value *= S(term.coefficient);
    if (pass.blends && term.coefficient != 1)
      value += S(1 - term.coefficient) * parameter<S>(pass, i);
  }
  std::ranges::sort(values, {}, [](S x) { return std::tuple(x, !std::signbit(x)); });
  const std::span kept(values.begin() + pass.dropped, values.end() - pass.dropped);
  S sum = kept[0];
  for (S value : kept.subspan(1)) sum += value;
  return std::clamp(sum / S(kept.size()), kept.front(), kept.back());
}

template <class S>
S weighted_sum(const Pass& pass, size_t i) {
  S value = 0;
  for (size_t k = 0; k < pass.term_count; ++k) {
    const Term& term = pass.terms[k];
    const S product =
        S(term.coefficient) * S(get(term.wide ? wide(pass.dtype) : pass.dtype, term.data, i));
    value = k ? value + product : product;
  }
  return value;
}

template <class S>
double run_element(const Pass& pass, size_t i) {
  S value = pass.trims ? trimmed_mean<S>(pass, i) : weighted_sum<S>(pass, i);
  if (pass.keep != 0) value += S(pass.keep) * parameter<S>(pass, i);
  value /= S(pass.divisor);

  S gradient = value;
  if (pass.rule) {
    const S p = parameter<S>(pass, i);
    if (pass.towards) gradient = p - value;
    S state[kStateSlots] = {};
    for (int slot = 0; slot < kStateSlots; ++slot) {
      if (pass.state[slot]) state[slot] = element<S>(pass.state[slot], i);
    }
    value = step(pass, p, gradient * S(pass.clip) * S(pass.clip_again), state);
    for (int slot = 0; slot < kStateSlots; ++slot) {
      if (pass.state[slot]) set_element(pass.state[slot], i, state[slot]);
    }
  }

  if (pass.master) set_element(pass.master, i, value);
  for (size_t k = 0; k < pass.output_count; ++k) {
    put(pass.wide_outputs ? wide(pass.dtype) : pass.dtype, pass.outputs[k], i, value);
  }
  return double(gradient) * gradient;
}

}  // namespace

double reference_run(const Pass& pass, size_t begin, size_t end) {
  double squares = 0;
  for (size_t i = begin; i < end; ++i) {
    squares +=
        pass.dtype == DType::kFloat64 ? run_element<double>(pass, i) : run_element<float>(pass, i);
  }
  return squares;
}

}  // namespace gradpool
