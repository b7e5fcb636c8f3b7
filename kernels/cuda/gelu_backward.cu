#include "kernels/cuda/activations.cuh"
#include "kernels/cuda/packs.cuh"

namespace {

template <class T> struct Slopes {
    const T *dy, *x;
    T *dx;
    int64_t count;
};

template <class T> __global__ void __launch_bounds__(THREADS) apply_slopes(const __grid_constant__ Slopes<T> p) {
    int64_t at = grid_thread() * PACK, left = p.count - at;
    if (left <= 0)
        return;
    Pack<T> grads = load(p.dy + at, left), values = load(p.x + at, left);
    float dx[PACK];
    UNROLL
    for (int i = 0; i < PACK; i++)
        dx[i] = grads[i] * unary_f32<OP_GELU_SLOPE>(values[i]);
    store(p.dx + at, left, dx);
}

} // namespace

CUDA_BODY(gelu_backward) {
    return with_float_type(args->x, [&](auto type) {
        using T = decltype(type);
        Slopes<T> p = {elements<T>(args->dy), elements<T>(args->x), elements<T>(args->dx), args->x->count};
        return launch(context, apply_slopes<T>, thread_for_each(ceil_div(p.count, PACK)), p);
    });
}
