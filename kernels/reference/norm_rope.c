#include "kernels/reference/reference.h"

REFERENCE(norm_rope) {
    int64_t tokens = args->x->shape[1], heads = args->x->shape[2], width = args->x->shape[3];
    for (int64_t row = 0; row < args->rstd->count; row++) {
        int64_t first = row * width, angles = row / heads % tokens * width;
        double squares = 0;
        for (int64_t i = 0; i < width; i++)
            squares += pow(get(args->x, first + i), 2);
        double rstd = 1 / sqrt(squares / (double)width + args->eps);
        for (int64_t i = 0; i < width; i++) {
            double own = get(args->x, first + i) * get(args->weight, i);
            double other = get(args->x, first + (i ^ 1)) * get(args->weight, i ^ 1);
            set(args->y, first + i, (own * get(args->cos, angles + i) + other * get(args->sin, angles + i)) * rstd);
        }
        set(args->rstd, row, rstd);
    }
    return NULL;
}

// The gradient of element i of the norm's result.
static double turned_back(const norm_rope_backward_args *args, int64_t row, int64_t i) {
    int64_t width = args->x->shape[3], angles = row / args->x->shape[2] % args->x->shape[1] * width;
    return get(args->dy, row * width + i) * get(args->cos, angles + i) +
           get(args->dy, row * width + (i ^ 1)) * get(args->sin, angles + (i ^ 1));
}

REFERENCE(norm_rope_backward) {
    int64_t heads = args->x->shape[2], width = args->x->shape[3];
    for (int64_t row = 0; row < args->rstd->count; row++) {
        double rstd = get(args->rstd, row), along_x = 0;
        for (int64_t i = 0; i < width; i++)
            along_x += turned_back(args, row, i) * get(args->weight, i) * get(args->x, row * width + i) * rstd;
        for (int64_t i = 0; i < width; i++) {
            double grad = turned_back(args, row, i) * get(args->weight, i);
            set(args->dx, row * width + i,
                (grad - get(args->x, row * width + i) * rstd * along_x / (double)width) * rstd);
        }
    }
    for (int64_t at = 0; at < args->dweights->count; at++) {
        double sum = 0;
        for (int64_t row = at / width * heads; row < (at / width + 1) * heads; row++)
            sum += turned_back(args, row, at % width) * get(args->x, row * width + at % width) * get(args->rstd, row);
        set(args->dweights, at, sum);
    }
    return NULL;
}
