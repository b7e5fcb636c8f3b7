#include "kernels/cuda/packs.cuh"

namespace {

template <class T> struct Heads {
    const T *x;
    T *y;
    int64_t count, token_stride, head_stride;

    Heads(tensor from, tensor to)
        : x(elements<T>(from)), y(elements<T>(to)), count(from ? from->shape[1] : 0),
          token_stride(from ? from->strides[0] : 0), head_stride(from ? from->strides[1] : 0) {}
};

// Plain rope has only queries.
template <class T> struct Rope {
    Heads<T> q, k, v;
    const float *cos, *sin;
    const int32_t *slots;
    int64_t tokens, capacity, width, half;
    float direction;
    Reporter reporter;

    __host__ __device__ int64_t heads() const {
        return q.count + k.count + v.count;
    }

    // A thread turns a pack of pairs, or copies a pack of what follows them.
    __host__ __device__ int64_t head_threads() const {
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

template <class T> DEVICE void turn_pack(const Rope<T> &p, T *y, const T *x, int64_t angle, int64_t left) {
    Pack<T> lows = load(x, left), highs = load(x + p.half, left);
    Pack<float> cosines = load(p.cos + angle, left), sines = load(p.sin + angle, left);
    float new_lows[PACK], new_highs[PACK];
    UNROLL
    for (int i = 0; i < PACK; i++) {
        float sine = sines[i] * p.direction;
        new_lows[i] = fmaf(lows[i], cosines[i], -highs[i] * sine);
        new_highs[i] = fmaf(highs[i], cosines[i], lows[i] * sine);
    }
    store(y, left, new_lows);
    store(y + p.half, left, new_highs);
}

template <class T> __global__ void __launch_bounds__(THREADS) turn_pairs(const __grid_constant__ Rope<T> p) {
    const int64_t packs = p.head_threads(), row = grid_thread() / packs, at = (grid_thread() - row * packs) * PACK;
    const int64_t token = row / p.heads(), number = row - token * p.heads();
    const bool is_query = number < p.q.count, is_value = number >= p.q.count + p.k.count;
    if (token >= p.tokens || (!is_query && !p.reporter.accepts(p.slots[token], p.capacity)))
        return;
    const Heads<T> &own = is_query ? p.q : is_value ? p.v : p.k;
    const int64_t head = is_query ? number : number - p.q.count - (is_value ? p.k.count : 0);
    const T *x = own.x + token * own.token_stride + head * own.head_stride;
    T *y = own.y + (is_query ? token * own.count + head : head * p.capacity + p.slots[token]) * p.width;
    if (at >= p.half) {
        int64_t rest = 2 * p.half + at - round_up(p.half, PACK);
        copy_pack(y + rest, x + rest, p.width - rest);
    } else if (is_value) {
        copy_pack(y + at, x + at, p.half - at);
        copy_pack(y + p.half + at, x + p.half + at, p.half - at);
    } else {
        turn_pack(p, y + at, x + at, token * p.half + at, p.half - at);
    }
}

const char *turn(rille_context *context, const rope_store_args &args, float direction) {
    if (args.q->shape[1] == 0 && (!args.k || args.k->count == 0))
        return nullptr;
    return with_float_type(args.q, [&](auto type) {
        using T = decltype(type);
        Rope<T> p = {{args.q, args.y},
                     {args.k, args.keys},
                     {args.v, args.values},
                     elements<float>(args.cos),
                     elements<float>(args.sin),
                     elements<int32_t>(args.slots),
                     args.q->shape[0],
                     args.keys ? args.keys->shape[1] : 0,
                     last_size(args.q),
                     args.cos ? args.cos->shape[1] : 0,
                     direction,
                     {context, SLOT_rope_store}};
        return launch(context, turn_pairs<T>, thread_for_each(p.tokens * p.heads() * p.head_threads()), p);
    });
}

} // namespace

CUDA_BODY(rope) {
    rope_store_args queries = {};
    queries.q = args->x;
    queries.cos = args->cos;
    queries.sin = args->sin;
    queries.y = args->y;
    return turn(context, queries, args->inverse ? -1.0f : 1.0f);
}

CUDA_BODY(rope_store) {
    return turn(context, *args, 1);
}
