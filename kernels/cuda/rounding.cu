#include "kernels/cuda/rounding.cuh"

namespace {

struct Rounding {
    Masters parts;
    Floats whole;
    int64_t count;
    rounding_keys keys;
};

template <bool JOINS> __global__ void __launch_bounds__(THREADS) convert_masters(const __grid_constant__ Rounding p) {
    int64_t at = grid_thread() * PACK, left = p.count - at;
    if (left <= 0)
        return;
    float values[PACK];
    if constexpr (JOINS) {
        p.parts.read(values, at, left, counters_from(at, p.keys));
        p.whole.write(at, left, values);
    } else {
        p.whole.read(values, at, left);
        p.parts.write(at, left, values, counters_from(at, p.keys));
    }
}

} // namespace

CUDA_BODY(stochastic_round) {
    Rounding p = {{elements<bf16>(args->out), elements<bf16>(args->remainder)}, args->x, args->x->count, args->keys};
    return launch(context, convert_masters<false>, thread_for_each(ceil_div(p.count, PACK)), p);
}

CUDA_BODY(join_master) {
    Masters parts = {elements<bf16>(args->weight), elements<bf16>(args->remainder)};
    Rounding p = {parts, args->master, args->master->count, args->keys};
    return launch(context, convert_masters<true>, thread_for_each(ceil_div(p.count, PACK)), p);
}
