#include "kernels/reference/reference.h"

typedef struct {
    tensor cos, sin; // or NULL, to copy
    bool inverse;
} angles;

static void turn_head(tensor to, int64_t to_at, tensor x, int64_t token, int64_t head, angles by) {
    const int64_t half = by.cos ? by.cos->shape[1] : 0, at = token * x->strides[0] + head * x->strides[1];
    for (int64_t i = 0; i < half; i++) {
        double cosine = get(by.cos, token * half + i), sine = get(by.sin, token * half + i) * (by.inverse ? -1 : 1);
        double low = get(x, at + i), high = get(x, at + half + i);
        set(to, to_at + i, low * cosine - high * sine);
        set(to, to_at + half + i, high * cosine + low * sine);
    }
    for (int64_t i = 2 * half; i < last_size(x); i++)
        copy_element(to, to_at + i, x, at + i);
}

static void turn_all(tensor y, tensor x, angles by) {
    for (int64_t row = 0, heads = x->shape[1]; row < x->shape[0] * heads; row++)
        turn_head(y, row * last_size(x), x, row / heads, row % heads, by);
}

REFERENCE(rope) {
    turn_all(args->y, args->x, (angles){args->cos, args->sin, args->inverse});
    return NULL;
}

REFERENCE(rope_store) {
    const angles by = {args->cos, args->sin, false};
    turn_all(args->y, args->q, by);
    for (int64_t token = 0; token < args->slots->count; token++) {
        for (int64_t head = 0; head < args->k->shape[1]; head++) {
            int64_t at = (head * args->keys->shape[1] + get_integer(args->slots, token)) * last_size(args->k);
            turn_head(args->keys, at, args->k, token, head, by);
            turn_head(args->values, at, args->v, token, head, (angles){0});
        }
    }
    return NULL;
}
