#include "kernels/cpu/cpu.h"

CPU_BODY(rope) {
    int64_t heads = args->x->shape[1], half = args->cos->shape[1], width = last_size(args->x);
    float direction = args->inverse ? -1 : 1;
#pragma omp parallel for num_threads(team_size(context, args->x->count))
    for (int64_t token = 0; token < args->x->shape[0]; token++) {
        for (int64_t i = 0; i < half; i += LANES) {
            int64_t count = half - i;
            vec cosine = vec_load(args->cos, token * half + i, count);
            vec sine = vec_load(args->sin, token * half + i, count) * direction;
            for (int64_t head = 0; head < heads; head++) {
                int64_t at = (token * heads + head) * width + i;
                vec low = vec_load(args->x, at, count), high = vec_load(args->x, at + half, count);
                vec_store(args->y, at, count, low * cosine - high * sine);
                vec_store(args->y, at + half, count, high * cosine + low * sine);
            }
        }
        for (int64_t head = 0; 2 * half < width && head < heads; head++) {
            int64_t rest = (token * heads + head) * width + 2 * half;
            memcpy(element_address(args->y, rest), element_address(args->x, rest),
                   (size_t)((width - 2 * half) * dtype_size(args->x->dtype)));
        }
    }
    return NULL;
}
