#include "reference.h"

#include <cmath>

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
  } else if (rule.weight_decay != 0) {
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
double run_element(const Pass& pass, size_t i) {
  S value = 0;
  for (size_t k = 0; k < pass.term_count; ++k) {
    const Term& term = pass.terms[k];
    const S product =
        S(term.coefficient) * S(get(term.wide ? wide(pass.dtype) : pass.dtype, term.data, i));
    value = k ? value + product : product;
  }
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
    value = step(pass, p, gradient * S(pass.clip), state);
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
