// Reductions of [A, R, B] along R. A long R is cut into stretches, whose partial results a second kernel combines. The
// order follows from R and B alone.
#include "kernels/cuda/folds.cuh"
#include "kernels/cuda/packs.cuh"
#include "kernels/formulas.h"

namespace {

constexpr int64_t BLOCK_STRETCH = 1 << 15, THREAD_STRETCH = 256;

struct Reduction {
    rille_view out, x;
    int64_t op, stretch, stretches;
    void *partials; // [A, B, stretches]
};

struct FloatSum : Add {
    using State = double;
    static DEVICE State none() {
        return 0;
    }
    static DEVICE State of(const Reduction &p, int64_t at) {
        double value = get(&p.x, at);
        return p.op == OP_SUM ? value : value * value;
    }
    static DEVICE void finish(const Reduction &p, int64_t result, State sum) {
        set(&p.out, result, sum);
    }
};

struct IntegerSum : Add {
    using State = unsigned long long; // which wraps around
    static DEVICE State none() {
        return 0;
    }
    static DEVICE State of(const Reduction &p, int64_t at) {
        State value = get_integer(&p.x, at);
        return p.op == OP_SUM ? value : value * value;
    }
    static DEVICE void finish(const Reduction &p, int64_t result, State sum) {
        set_integer(&p.out, result, int64_t(sum));
    }
};

struct Extreme {
    struct State {
        int64_t merit, at;
    };
    DEVICE State operator()(State a, State b) const {
        return a.merit > b.merit || (a.merit == b.merit && a.at < b.at) ? a : b;
    }
    static DEVICE State none() {
        return {INT64_MIN, INT64_MAX};
    }
    static DEVICE bool wants_largest(const Reduction &p) {
        return p.op == OP_MAX || p.op == OP_ARGMAX;
    }
    static DEVICE State of(const Reduction &p, int64_t at) {
        if (!is_floating(p.x.dtype))
            return {wants_largest(p) ? get_integer(&p.x, at) : ~get_integer(&p.x, at), at};
        float value = Floats(&p.x).get(at);
        return {ordered_bits(wants_largest(p) ? value : -value), at};
    }
    static DEVICE void finish(const Reduction &p, int64_t result, State best) {
        int64_t length = p.x.shape[1];
        if (p.op == OP_ARGMAX || p.op == OP_ARGMIN)
            set(&p.out, result, length == 0 ? 0 : double(best.at / p.x.shape[2] % length));
        else if (length == 0)
            set(&p.out, result, wants_largest(p) ? -INFINITY : INFINITY);
        else
            copy_element(&p.out, result, &p.x, best.at);
    }
};

template <class Fold>
DEVICE void deliver(const Reduction &p, int64_t result, int64_t part, typename Fold::State state) {
    if (p.stretches == 1)
        Fold::finish(p, result, state);
    else
        static_cast<typename Fold::State *>(p.partials)[result * p.stretches + part] = state;
}

// For B = 1: a block reads a stretch together.
// Left to aim for more resident blocks, ptxas spills on sm_100.
template <class Fold> __global__ void __launch_bounds__(THREADS, 1) fold_by_block(const __grid_constant__ Reduction p) {
    int64_t length = p.x.shape[1], result = blockIdx.x / p.stretches, part = blockIdx.x % p.stretches;
    int64_t first = result * length + part * p.stretch, end = min_i64(first + p.stretch, (result + 1) * length);
    typename Fold::State state = Fold::none();
    for (int64_t at = first + threadIdx.x * PACK; at < end; at += blockDim.x * PACK) {
        if constexpr (std::is_same_v<Fold, FloatSum>) {
            if (is_floating(p.x.dtype)) {
                float values[PACK], sum = 0;
                Floats(&p.x).read(values, at, end - at);
                UNROLL
                for (float value : values)
                    sum = fmaf(value, p.op == OP_SUM ? 1 : value, sum);
                state += sum;
                continue;
            }
        }
        for (int64_t i = at; i < min_i64(end, at + PACK); i++)
            state = Fold()(state, Fold::of(p, i));
    }
    state = block_fold(state, Fold());
    if (threadIdx.x == 0)
        deliver<Fold>(p, result, part, state);
}

// Neighbouring threads take neighbouring results.
template <class Fold> __global__ void __launch_bounds__(THREADS) fold_by_thread(const __grid_constant__ Reduction p) {
    if (grid_thread() >= p.out.count * p.stretches)
        return;
    int64_t length = p.x.shape[1], inner = p.x.shape[2], part = p.stretches > 1 ? grid_thread() / p.out.count : 0;
    int64_t result = grid_thread() - part * p.out.count, outer = result / inner;
    int64_t first = outer * length * inner + (result - outer * inner);
    typename Fold::State state = Fold::none();
    for (int64_t r = part * p.stretch; r < min_i64(length, (part + 1) * p.stretch); r++)
        state = Fold()(state, Fold::of(p, first + r * inner));
    deliver<Fold>(p, result, part, state);
}

// The same sums for a short R of floats, a pack at a time: attention's gradients over the heads of a group.
__global__ void __launch_bounds__(THREADS) sum_packs(const __grid_constant__ Reduction p) {
    int64_t length = p.x.shape[1], inner = p.x.shape[2], result = grid_thread() * PACK, outer = result / inner;
    if (result >= p.out.count)
        return;
    double sums[PACK] = {};
    float values[PACK];
    for (int64_t r = 0; r < length; r++) {
        Floats(&p.x).read(values, (outer * length + r) * inner + (result - outer * inner), PACK);
        UNROLL
        for (int i = 0; i < PACK; i++)
            sums[i] += values[i];
    }
    UNROLL
    for (int i = 0; i < PACK; i++)
        values[i] = float(sums[i]);
    Floats(&p.out).write(result, PACK, values);
}

template <class Fold> __global__ void __launch_bounds__(THREADS) fold_partials(const __grid_constant__ Reduction p) {
    int64_t result = grid_thread() / WARP;
    if (result >= p.out.count)
        return;
    typename Fold::State state = Fold::none();
    for (int64_t part = lane(); part < p.stretches; part += WARP)
        state = Fold()(state, static_cast<typename Fold::State *>(p.partials)[result * p.stretches + part]);
    state = warp_fold(state, Fold());
    if (lane() == 0)
        Fold::finish(p, result, state);
}

template <class Fold> const char *fold(rille_context *context, const reduce_args *args) {
    int64_t length = args->x->shape[1], results = args->out->count;
    bool is_by_block = args->x->shape[2] == 1 && length > WARP;
    Reduction p = {*args->out, *args->x, args->op, is_by_block ? BLOCK_STRETCH : THREAD_STRETCH, 1, nullptr};
    bool are_floats = is_floating(args->x->dtype) && is_floating(args->out->dtype);
    if (args->op == OP_SUM && are_floats && length <= WARP && args->x->shape[2] % PACK == 0)
        return launch(context, sum_packs, thread_for_each(results / PACK), p);
    if (length > p.stretch) {
        p.stretches = ceil_div(length, p.stretch);
        p.partials = context->workspace(context, results * p.stretches * sizeof(typename Fold::State));
        if (!p.partials)
            return NO_WORKSPACE;
    }
    if (is_by_block) {
        int threads = int(min_i64(THREADS, threads_for_row(length, PACK)));
        TRY(launch(context, fold_by_block<Fold>, {results * p.stretches, threads, FOLD_BYTES}, p));
    } else {
        TRY(launch(context, fold_by_thread<Fold>, thread_for_each(results * p.stretches), p));
    }
    return p.stretches > 1 ? launch(context, fold_partials<Fold>, warp_for_each(results), p) : nullptr;
}

} // namespace

CUDA_BODY(reduce) {
    if (args->op != OP_SUM && args->op != OP_SUM_SQUARES)
        return fold<Extreme>(context, args);
    bool is_exact = !is_floating(args->x->dtype) && !is_floating(args->out->dtype);
    return is_exact ? fold<IntegerSum>(context, args) : fold<FloatSum>(context, args);
}
