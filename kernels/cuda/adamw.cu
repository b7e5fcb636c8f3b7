#include "kernels/cuda/rounding.cuh"

namespace {

template <class T> struct Update {
    T *weight;
    bf16 *remainder;
    float *mean, *variance;
    const float *grad;
    int64_t count;
    float grad_scale, beta1, rest1, beta2, rest2, eps;
    float kept, step_size, unbiased_root; // 1 - lr · decay; lr over the mean's bias; 1 over the root of the variance's
    rounding_keys keys;
};

template <class T> __global__ void __launch_bounds__(THREADS) update(const __grid_constant__ Update<T> p) {
    int64_t at = grid_thread() * PACK, left = p.count - at;
    if (left <= 0)
        return;
    Pack<float> grads = load(p.grad + at, left), means = load(p.mean + at, left);
    Pack<float> variances = load(p.variance + at, left);
    float mean[PACK], variance[PACK], weight[PACK];
    [[maybe_unused]] const Counters counters = counters_from(at, p.keys);
    if constexpr (sizeof(T) == sizeof(float))
        Floats(p.weight).read(weight, at, left);
    else
        Masters{p.weight, p.remainder}.read(weight, at, left, counters);
    UNROLL
    for (int i = 0; i < PACK; i++) {
        float grad = grads[i] * p.grad_scale;
        mean[i] = fmaf(p.beta1, means[i], p.rest1 * grad);
        variance[i] = fmaf(p.beta2, variances[i], p.rest2 * grad * grad);
        float change = p.step_size * mean[i] / fmaf(sqrtf(variance[i]), p.unbiased_root, p.eps);
        weight[i] = fmaf(weight[i], p.kept, -change);
    }
    store(p.mean + at, left, mean);
    store(p.variance + at, left, variance);
    if constexpr (sizeof(T) == sizeof(float))
        store(p.weight + at, left, weight);
    else
        Masters{p.weight, p.remainder}.write(at, left, weight, counters);
}

} // namespace

CUDA_BODY(adamw) {
    return with_float_type(args->weight, [&](auto type) {
        using T = decltype(type);
        Update<T> p = {elements<T>(args->weight),
                       elements<bf16>(args->remainder),
                       elements<float>(args->mean),
                       elements<float>(args->variance),
                       elements<float>(args->grad),
                       args->grad->count,
                       float(args->grad_scale),
                       float(args->beta1),
                       float(1 - args->beta1),
                       float(args->beta2),
                       float(1 - args->beta2),
                       float(args->eps),
                       float(1 - args->lr * args->weight_decay),
                       float(args->lr / (1 - pow(args->beta1, double(args->step)))),
                       float(1 / sqrt(1 - pow(args->beta2, double(args->step)))),
                       args->keys};
        return launch(context, update<T>, thread_for_each(ceil_div(p.count, PACK)), p);
    });
}
