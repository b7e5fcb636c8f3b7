// Half a warp takes a head, which at FLUX's width is one pack for each lane. A pack holds whole pairs.
#include "kernels/cuda/folds.cuh"
#include "kernels/cuda/packs.cuh"

namespace {

constexpr int TEAM = WARP / 2;

template <class T> struct Heads {
    const T *x, *weight;
    const float *cos, *sin;
    int64_t tokens, length, heads, width; // tokens of all samples, and of one
};

template <class T> Heads<T> heads_of(tensor x, tensor weight, tensor cos, tensor sin) {
    return {elements<T>(x), elements<T>(weight), elements<float>(cos), elements<float>(sin), x->shape[0] * x->shape[1],
            x->shape[1],    x->shape[2],         x->shape[3]};
}

// A team past the end is given a width of 0, since its lanes must still take part in their warp's folds.
template <class Visit> DEVICE void each_team_pack(int64_t width, Visit visit) {
    for (int64_t at = threadIdx.x % TEAM * PACK; at < width; at += TEAM * PACK)
        visit(at, width - at);
}

template <class T> struct Turn {
    Heads<T> in;
    T *y;
    float *rstd;
    float eps;
};

template <class T> __global__ void __launch_bounds__(THREADS) turn_heads(const __grid_constant__ Turn<T> p) {
    const Heads<T> &in = p.in;
    const int64_t row = grid_thread() / TEAM, first = row * in.width, angles = row / in.heads % in.length * in.width;
    const bool exists = row < in.tokens * in.heads;
    float squares = 0;
    each_team_pack(exists ? in.width : 0, [&](int64_t at, int64_t left) {
        Pack<T> values = load(in.x + first + at, left);
        UNROLL
        for (int i = 0; i < PACK; i++)
            squares = fmaf(values[i], values[i], squares);
    });
    const float rstd = 1 / sqrtf(warp_fold<TEAM>(squares, Add()) / float(in.width) + p.eps);
    each_team_pack(exists ? in.width : 0, [&](int64_t at, int64_t left) {
        Pack<T> values = load(in.x + first + at, left), weights = load(in.weight + at, left);
        Pack<float> cosines = load(in.cos + angles + at, left), sines = load(in.sin + angles + at, left);
        float y[PACK];
        UNROLL
        for (int i = 0; i < PACK; i++)
            y[i] = fmaf(values[i] * weights[i], cosines[i], values[i ^ 1] * weights[i ^ 1] * sines[i]) * rstd;
        store(p.y + first + at, left, y);
    });
    if (exists && threadIdx.x % TEAM == 0)
        p.rstd[row] = rstd;
}

template <class T> struct TurnBackward {
    Heads<T> in;
    const T *dy;
    const float *rstd;
    T *dx;
    float *dweights;
};

template <class T>
DEVICE void turn_back(float (&grads)[PACK], const TurnBackward<T> &p, int64_t token, int64_t first, int64_t at) {
    int64_t angles = token % p.in.length * p.in.width + at, left = p.in.width - at;
    Pack<T> dy = load(p.dy + first + at, left);
    Pack<float> cosines = load(p.in.cos + angles, left), sines = load(p.in.sin + angles, left);
    UNROLL
    for (int i = 0; i < PACK; i++)
        grads[i] = fmaf(dy[i], cosines[i], dy[i ^ 1] * sines[i ^ 1]);
}

// A team goes through all heads of a token, and each lane alone touches its columns of the weight's gradient.
template <class T>
__global__ void __launch_bounds__(THREADS) turn_heads_backward(const __grid_constant__ TurnBackward<T> p) {
    const Heads<T> &in = p.in;
    const int64_t token = grid_thread() / TEAM, width = token < in.tokens ? in.width : 0;
    each_team_pack(width, [&](int64_t at, int64_t left) {
        const float zeros[PACK] = {};
        store(p.dweights + token * width + at, left, zeros);
    });
    for (int64_t row = token * in.heads; row < (token + 1) * in.heads; row++) {
        const float rstd = width > 0 ? p.rstd[row] : 0;
        float product = 0;
        each_team_pack(width, [&](int64_t at, int64_t left) {
            Pack<T> values = load(in.x + row * width + at, left), weights = load(in.weight + at, left);
            Pack<float> before = load(p.dweights + token * width + at, left);
            float terms[PACK];
            turn_back(terms, p, token, row * width, at);
            UNROLL
            for (int i = 0; i < PACK; i++) {
                float term = terms[i] * (values[i] * rstd);
                product = fmaf(term, weights[i], product);
                terms[i] = before[i] + term;
            }
            store(p.dweights + token * width + at, left, terms);
        });
        const float along_x = warp_fold<TEAM>(product, Add()) / float(in.width) * rstd;
        each_team_pack(width, [&](int64_t at, int64_t left) {
            Pack<T> values = load(in.x + row * width + at, left), weights = load(in.weight + at, left);
            float dx[PACK];
            turn_back(dx, p, token, row * width, at);
            UNROLL
            for (int i = 0; i < PACK; i++)
                dx[i] = fmaf(dx[i], weights[i], -values[i] * along_x) * rstd;
            store(p.dx + row * width + at, left, dx);
        });
    }
}

} // namespace

CUDA_BODY(norm_rope) {
    return with_float_type(args->x, [&](auto type) {
        using T = decltype(type);
        Turn<T> p = {heads_of<T>(args->x, args->weight, args->cos, args->sin), elements<T>(args->y),
                     elements<float>(args->rstd), float(args->eps)};
        return launch(context, turn_heads<T>, thread_for_each(args->rstd->count * TEAM), p);
    });
}

CUDA_BODY(norm_rope_backward) {
    return with_float_type(args->x, [&](auto type) {
        using T = decltype(type);
        TurnBackward<T> p = {heads_of<T>(args->x, args->weight, args->cos, args->sin), elements<T>(args->dy),
                             elements<float>(args->rstd), elements<T>(args->dx), elements<float>(args->dweights)};
        return launch(context, turn_heads_backward<T>, thread_for_each(p.in.tokens * TEAM), p);
    });
}
