#include "kernels/cpu/rounding.h"

CPU_BODY(stochastic_round) {
    const int64_t count = args->x->count;
#pragma omp parallel for num_threads(team_size(context, count))
    for (int64_t first = 0; first < count; first += ROUNDING_BLOCK)
        round_block(args->out, args->x, first, min_i64(first + ROUNDING_BLOCK, count), &args->keys);
    return NULL;
}
