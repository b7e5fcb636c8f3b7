#include "kernels/reference/reference.h"

REFERENCE(rope) {
    int64_t heads = args->x->shape[1], half = args->cos->shape[1], width = last_size(args->x);
    for (int64_t row = 0; row < args->x->shape[0] * heads; row++) {
        for (int64_t i = 0; i < half; i++) {
            int64_t angle = row / heads * half + i, low = row * width + i, high = low + half;
            double cosine = get(args->cos, angle), sine = get(args->sin, angle) * (args->inverse ? -1 : 1);
            set(args->y, low, get(args->x, low) * cosine - get(args->x, high) * sine);
            set(args->y, high, get(args->x, high) * cosine + get(args->x, low) * sine);
        }
        for (int64_t i = 2 * half; i < width; i++)
            copy_element(args->y, row * width + i, args->x, row * width + i);
    }
    return NULL;
}
