// The optimizers. Each is called with a position, the parameters p and the gradients g there,
// updates its state, and returns the new parameters. The operations come in torch.optim's order, so
// that the results round alike. Only for kernels.cpp.
#pragma once

#include "kernels/batch.h"
#include "kernels/kernels.h"
#include "kernels/simd.h"

namespace gradpool {
namespace {

template <class Format>
struct Sgd {
  using S = typename Format::Scalar;
  using V = typename Format::Vector;

  explicit Sgd(const Pass& pass)
      : lr(pass.rule->lr),
        momentum(pass.rule->momentum),
        undamped(1 - pass.rule->dampening),
        decay(pass.rule->weight_decay),
        decays(pass.rule->weight_decay != 0),
        nesterov(pass.rule->nesterov),
        first(pass.first_momentum),
        velocity(pass.state[0]) {}

  GRADPOOL_INLINE V operator()(auto at, V p, V g) const {
    if (decays) g += decay * p;
    if (velocity) {
      const V v = first ? g : at.read_wide(velocity) * momentum + undamped * g;
      at.write_wide(velocity, v);
      g = nesterov ? g + momentum * v : v;
    }
    return p - lr * g;
  }

  S lr, momentum, undamped, decay;
  bool decays, nesterov, first;
  void* velocity;
};

// start + w * (end - start), computed from the nearer end as torch.lerp does.
template <class S>
struct Lerp {
  explicit Lerp(double w) : from_start(w < 0.5), weight(from_start ? S(w) : S(w) - 1) {}

  template <class V>
  GRADPOOL_INLINE V operator()(V start, V end) const {
    return (from_start ? start : end) + weight * (end - start);
  }

  bool from_start;
  S weight;
};

// Adam, and AdamW, which shrinks the parameter where Adam adds to the gradient.
template <class Format>
struct Adam {
  using S = typename Format::Scalar;
  using V = typename Format::Vector;

  explicit Adam(const Pass& pass)
      : lerp(1 - pass.rule->beta1),
        beta2(pass.rule->beta2),
        rest2(1 - pass.rule->beta2),
        eps(pass.rule->eps),
        step_size(pass.rule->lr / pass.correction1),
        correction2(pass.correction2),
        decay(pass.rule->weight_decay),
        shrink(1 - pass.rule->lr * pass.rule->weight_decay),
        decoupled(pass.rule->optimizer == Optimizer::kAdamW),
        decays(pass.rule->weight_decay != 0),
        mean(pass.state[0]),
        square(pass.state[1]) {}

  GRADPOOL_INLINE V operator()(auto at, V p, V g) const {
    if (decoupled) {
      p *= shrink;
    } else if (decays) {
      g += decay * p;
    }
    const V m = lerp(at.read_wide(mean), g);
    const V v = at.read_wide(square) * beta2 + rest2 * g * g;
    at.write_wide(mean, m);
    at.write_wide(square, v);
    return p - step_size * m / (root(v) / correction2 + eps);
  }

  Lerp<S> lerp;
  S beta2, rest2, eps, step_size, correction2, decay, shrink;
  bool decoupled, decays;
  void *mean, *square;
};

template <class Format>
struct Adagrad {
  using S = typename Format::Scalar;
  using V = typename Format::Vector;

  explicit Adagrad(const Pass& pass)
      : lr(pass.rule->lr),
        eps(pass.rule->eps),
        decay(pass.rule->weight_decay),
        decays(pass.rule->weight_decay != 0),
        sum(pass.state[0]) {}

  GRADPOOL_INLINE V operator()(auto at, V p, V g) const {
    if (decays) g += decay * p;
    const V total = at.read_wide(sum) + g * g;
    at.write_wide(sum, total);
    return p - lr * g / (root(total) + eps);
  }

  S lr, eps, decay;
  bool decays;
  void* sum;
};

template <class Format>
struct RmsProp {
  using S = typename Format::Scalar;
  using V = typename Format::Vector;

  explicit RmsProp(const Pass& pass)
      : lerp(1 - pass.rule->alpha),
        lr(pass.rule->lr),
        alpha(pass.rule->alpha),
        rest(1 - pass.rule->alpha),
        eps(pass.rule->eps),
        momentum(pass.rule->momentum),
        decay(pass.rule->weight_decay),
        decays(pass.rule->weight_decay != 0),
        square(pass.state[0]),
        velocity(pass.state[1]),
        mean(pass.state[2]) {}

  GRADPOOL_INLINE V operator()(auto at, V p, V g) const {
    if (decays) g += decay * p;
    V variance = at.read_wide(square) * alpha + rest * g * g;
    at.write_wide(square, variance);
    if (mean) {
      const V m = lerp(at.read_wide(mean), g);
      at.write_wide(mean, m);
      variance -= m * m;
    }
    const V scale = root(variance) + eps;
    if (!velocity) return p - lr * g / scale;
    const V v = at.read_wide(velocity) * momentum + g / scale;
    at.write_wide(velocity, v);
    return p - lr * v;
  }

  Lerp<S> lerp;
  S lr, alpha, rest, eps, momentum, decay;
  bool decays;
  void *square, *velocity, *mean;
};

// Yogi as Flower's FedYogi computes it, with no bias correction.
template <class Format>
struct Yogi {
  using S = typename Format::Scalar;
  using V = typename Format::Vector;

  explicit Yogi(const Pass& pass)
      : lr(pass.rule->lr),
        beta1(pass.rule->beta1),
        rest1(1 - pass.rule->beta1),
        rest2(1 - pass.rule->beta2),
        eps(pass.rule->eps),
        mean(pass.state[0]),
        square(pass.state[1]) {}

  GRADPOOL_INLINE V operator()(auto at, V p, V g) const {
    const V m = beta1 * at.read_wide(mean) + rest1 * g;
    const V before = at.read_wide(square), target = g * g, change = rest2 * target;
    const V v = GRADPOOL_EACH(approach(before.parts[i], target.parts[i], change.parts[i]));
    at.write_wide(mean, m);
    at.write_wide(square, v);
    return p - lr * m / (root(v) + eps);
  }

  // v - change * sign(v - target)
  static GRADPOOL_INLINE auto approach(auto v, auto target, auto change) {
    return v == target ? v : v + (v > target ? -change : change);
  }

  S lr, beta1, rest1, rest2, eps;
  void *mean, *square;
};

}  // namespace
}  // namespace gradpool
