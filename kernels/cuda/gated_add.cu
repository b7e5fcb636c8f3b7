#include "kernels/cuda/packs.cuh"

namespace {

template <class T> struct GatedAdd {
    const T *residual, *gate, *x;
    T *y;
    int64_t rows, tokens, width;
};

template <class T> __global__ void __launch_bounds__(THREADS) add_gated(const __grid_constant__ GatedAdd<T> p) {
    int64_t packs = ceil_div(p.width, PACK), row = grid_thread() / packs, column = grid_thread() % packs * PACK;
    if (row >= p.rows)
        return;
    int64_t at = row * p.width + column, left = p.width - column;
    Pack<T> residuals = load(p.residual + at, left), values = load(p.x + at, left);
    Pack<T> gates = load(p.gate + row / p.tokens * p.width + column, left);
    float y[PACK];
    UNROLL
    for (int i = 0; i < PACK; i++)
        y[i] = fmaf(gates[i], values[i], residuals[i]);
    store(p.y + at, left, y);
}

template <class T> struct GatedAddBackward {
    const T *dy, *gate, *x;
    float *dgate;
    T *dx;
    int64_t tokens, width;
};

// A block takes a strip of one sample's columns. Its threads lie in rows across that, and each row takes some tokens.
constexpr int ACROSS = 8, STRIP = ACROSS * PACK, DOWN = THREADS / ACROSS;

template <class T>
__global__ void __launch_bounds__(THREADS) add_gated_backward(const __grid_constant__ GatedAddBackward<T> p) {
    const int64_t strips = ceil_div(p.width, STRIP), sample = blockIdx.x / strips, first = blockIdx.x % strips * STRIP;
    const int64_t column = first + threadIdx.x % ACROSS * PACK, left = p.width - column;
    float sums[PACK] = {};
    for (int64_t token = threadIdx.x / ACROSS; left > 0 && token < p.tokens; token += DOWN) {
        int64_t at = (sample * p.tokens + token) * p.width + column;
        Pack<T> grads = load(p.dy + at, left), values = load(p.x + at, left);
        Pack<T> gates = load(p.gate + sample * p.width + column, left);
        float dx[PACK];
        UNROLL
        for (int i = 0; i < PACK; i++) {
            sums[i] = fmaf(grads[i], values[i], sums[i]);
            dx[i] = grads[i] * gates[i];
        }
        store(p.dx + at, left, dx);
    }
    float *by_row = shared_memory<float>();
    store<true>(by_row + threadIdx.x * PACK, PACK, sums);
    __syncthreads();
    if (threadIdx.x >= STRIP || first + threadIdx.x >= p.width)
        return;
    float total = 0;
    for (int row = 0; row < DOWN; row++)
        total += by_row[row * STRIP + threadIdx.x];
    p.dgate[sample * p.width + first + threadIdx.x] = total;
}

} // namespace

CUDA_BODY(gated_add) {
    return with_float_type(args->x, [&](auto type) {
        using T = decltype(type);
        const int64_t *shape = args->x->shape;
        GatedAdd<T> p = {elements<T>(args->residual),
                         elements<T>(args->gate),
                         elements<T>(args->x),
                         elements<T>(args->y),
                         shape[0] * shape[1],
                         shape[1],
                         shape[2]};
        return launch(context, add_gated<T>, thread_for_each(p.rows * ceil_div(p.width, PACK)), p);
    });
}

CUDA_BODY(gated_add_backward) {
    return with_float_type(args->x, [&](auto type) {
        using T = decltype(type);
        const int64_t *shape = args->x->shape;
        GatedAddBackward<T> p = {elements<T>(args->dy),
                                 elements<T>(args->gate),
                                 elements<T>(args->x),
                                 elements<float>(args->dgate),
                                 elements<T>(args->dx),
                                 shape[1],
                                 shape[2]};
        Geometry geometry = {shape[0] * ceil_div(p.width, STRIP), THREADS, sizeof(float) * THREADS * PACK};
        return launch(context, add_gated_backward<T>, geometry, p);
    });
}
