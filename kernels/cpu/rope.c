#include "kernels/cpu/cpu.h"

typedef struct {
    tensor cos, sin; // or NULL, to copy
    float direction;
} angles;

// Where a token's heads go.
typedef struct {
    tensor to;
    int64_t first, stride;
} target;

static void turn_heads(target y, tensor from, int64_t token, angles by) {
    const rille_view to = *y.to, x = *from;
    const int64_t half = by.cos ? by.cos->shape[1] : 0, rest = x.shape[2] - 2 * half, first = token * x.strides[0];
    for (int64_t i = 0; i < half; i += LANES) {
        const int64_t count = half - i;
        const vec cosine = vec_load(by.cos, token * half + i, count);
        const vec sine = vec_load(by.sin, token * half + i, count) * by.direction;
        for (int64_t head = 0; head < x.shape[1]; head++) {
            const int64_t at = first + head * x.strides[1] + i, to_at = y.first + head * y.stride + i;
            const vec low = vec_load(&x, at, count), high = vec_load(&x, at + half, count);
            vec_store(&to, to_at, count, low * cosine - high * sine);
            vec_store(&to, to_at + half, count, high * cosine + low * sine);
        }
    }
    for (int64_t head = 0; rest > 0 && head < x.shape[1]; head++) {
        memcpy(element_address(&to, y.first + head * y.stride + 2 * half),
               element_address(&x, first + head * x.strides[1] + 2 * half), (size_t)(rest * dtype_size(x.dtype)));
    }
}

static target result_row(tensor y, int64_t token) {
    return (target){y, token * y->shape[1] * y->shape[2], y->shape[2]};
}

static target cache_slot(tensor cache, int64_t slot) {
    return (target){cache, slot * cache->shape[2], cache->shape[1] * cache->shape[2]};
}

CPU_BODY(rope) {
    const angles by = {args->cos, args->sin, args->inverse ? -1 : 1};
#pragma omp parallel for num_threads(team_size(context, args->x->count))
    for (int64_t token = 0; token < args->x->shape[0]; token++)
        turn_heads(result_row(args->y, token), args->x, token, by);
    return NULL;
}

CPU_BODY(rope_store) {
    const angles by = {args->cos, args->sin, 1};
#pragma omp parallel for num_threads(team_size(context, args->q->count + 2 * args->k->count))
    for (int64_t token = 0; token < args->slots->count; token++) {
        const int64_t slot = get_integer(args->slots, token);
        turn_heads(result_row(args->y, token), args->q, token, by);
        turn_heads(cache_slot(args->keys, slot), args->k, token, by);
        turn_heads(cache_slot(args->values, slot), args->v, token, (angles){0});
    }
    return NULL;
}
