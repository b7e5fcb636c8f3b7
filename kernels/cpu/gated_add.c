#include "kernels/cpu/cpu.h"

CPU_BODY(gated_add) {
    int64_t tokens = args->x->shape[1], width = args->x->shape[2];
#pragma omp parallel for num_threads(team_size(context, args->x->count))
    for (int64_t row = 0; row < args->x->shape[0] * tokens; row++) {
        int64_t first = row * width, gate = row / tokens * width;
        for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES)
            vec_store(args->y, first + i, left,
                      vec_fma(vec_load(args->gate, gate + i, left), vec_load(args->x, first + i, left),
                              vec_load(args->residual, first + i, left)));
    }
    return NULL;
}

// A task takes a strip of columns through all of a sample's tokens, a block of them at a time.
enum { STRIP_VECTORS = 16, STRIP = STRIP_VECTORS * LANES, BLOCK_TOKENS = 32 };

static void strip_backward(const gated_add_backward_args *args, int64_t sample, int64_t column) {
    int64_t tokens = args->x->shape[1], width = args->x->shape[2], count = min_i64(STRIP, width - column);
    int64_t gate = sample * width + column;
    vec totals[STRIP_VECTORS] = {0};
    for (int64_t block = 0; block < tokens; block += BLOCK_TOKENS) {
        vec sums[STRIP_VECTORS] = {0};
        for (int64_t token = block; token < min_i64(tokens, block + BLOCK_TOKENS); token++) {
            int64_t first = (sample * tokens + token) * width + column;
            for (int64_t i = 0, left = count; left > 0; i += LANES, left -= LANES) {
                vec dy = vec_load(args->dy, first + i, left);
                sums[i / LANES] = vec_fma(dy, vec_load(args->x, first + i, left), sums[i / LANES]);
                vec_store(args->dx, first + i, left, dy * vec_load(args->gate, gate + i, left));
            }
        }
        for (int i = 0; i < STRIP_VECTORS; i++)
            totals[i] += sums[i];
    }
    for (int64_t i = 0; i < count; i += LANES)
        vec_store(args->dgate, gate + i, count - i, totals[i / LANES]);
}

CPU_BODY(gated_add_backward) {
    int64_t strips = ceil_div(args->x->shape[2], STRIP);
#pragma omp parallel for num_threads(team_size(context, args->x->count))
    for (int64_t task = 0; task < args->x->shape[0] * strips; task++)
        strip_backward(args, task / strips, task % strips * STRIP);
    return NULL;
}
