#include "kernels/cuda/packs.cuh"

namespace {

template <class T> struct Rope {
    const T *x;
    const float *cos, *sin;
    T *y;
    int64_t rows, heads, width, half; // a row is one head of one token
    float direction;

    // A thread turns a pack of pairs, or copies a pack of what follows them.
    __host__ __device__ int64_t row_threads() const {
        return ceil_div(half, PACK) + ceil_div(width - 2 * half, PACK);
    }
};

template <class T> DEVICE void copy_pack(T *to, const T *from, int64_t left) {
    Pack<T> pack = load(from, left);
    float values[PACK];
    UNROLL
    for (int i = 0; i < PACK; i++)
        values[i] = pack[i];
    store(to, left, values);
}

template <class T> __global__ void __launch_bounds__(THREADS) turn_pairs(const __grid_constant__ Rope<T> p) {
    int64_t packs = p.row_threads(), row = grid_thread() / packs, at = (grid_thread() - row * packs) * PACK;
    if (row >= p.rows)
        return;
    if (at >= p.half) {
        int64_t rest = 2 * p.half + at - round_up(p.half, PACK);
        return copy_pack(p.y + row * p.width + rest, p.x + row * p.width + rest, p.width - rest);
    }
    int64_t left = p.half - at, angle = row / p.heads * p.half + at, low = row * p.width + at, high = low + p.half;
    Pack<T> lows = load(p.x + low, left), highs = load(p.x + high, left);
    Pack<float> cosines = load(p.cos + angle, left), sines = load(p.sin + angle, left);
    float new_lows[PACK], new_highs[PACK];
    UNROLL
    for (int i = 0; i < PACK; i++) {
        float sine = sines[i] * p.direction;
        new_lows[i] = fmaf(lows[i], cosines[i], -highs[i] * sine);
        new_highs[i] = fmaf(highs[i], cosines[i], lows[i] * sine);
    }
    store(p.y + low, left, new_lows);
    store(p.y + high, left, new_highs);
}

} // namespace

CUDA_BODY(rope) {
    return with_float_type(args->x, [&](auto type) {
        using T = decltype(type);
        int64_t heads = args->x->shape[1];
        Rope<T> p = {elements<T>(args->x), elements<float>(args->cos), elements<float>(args->sin),
                     elements<T>(args->y), args->x->shape[0] * heads,  heads,
                     last_size(args->x),   args->cos->shape[1],        args->inverse ? -1.0f : 1.0f};
        return launch(context, turn_pairs<T>, thread_for_each(p.rows * p.row_threads()), p);
    });
}
