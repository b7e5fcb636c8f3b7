#include "kernels/cuda/rounding.cuh"

namespace {

struct Rounding {
    bf16 *out;
    const float *x;
    int64_t count;
    rounding_keys keys;
};

__global__ void __launch_bounds__(THREADS) round_packs(const __grid_constant__ Rounding p) {
    int64_t at = grid_thread() * PACK, left = p.count - at;
    if (left <= 0)
        return;
    Pack<float> x = load(p.x + at, left);
    float values[PACK];
    UNROLL
    for (int i = 0; i < PACK; i++)
        values[i] = x[i];
    round_pack(values, at, p.keys);
    store(p.out + at, left, values);
}

} // namespace

CUDA_BODY(stochastic_round) {
    Rounding p = {elements<bf16>(args->out), elements<float>(args->x), args->x->count, args->keys};
    return launch(context, round_packs, thread_for_each(ceil_div(p.count, PACK)), p);
}
