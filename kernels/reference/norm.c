// RMS norm is layer norm with no mean and no bias, and adaptive norm is that with several weights: all share one loop.
#include "kernels/reference/reference.h"

static void normalize(const layer_norm_args *args, double offset) {
    int64_t width = last_size(args->x);
    for (int64_t row = 0; row < args->rstd->count; row++) {
        int64_t first = row * width, own = row / rows_per_weight(args->weight, args->rstd) * width;
        double mean = 0, variance = 0;
        for (int64_t i = 0; args->mean && i < width; i++)
            mean += get(args->x, first + i) / (double)width;
        for (int64_t i = 0; i < width; i++)
            variance += pow(get(args->x, first + i) - mean, 2) / (double)width;
        double rstd = 1 / sqrt(variance + args->eps);
        for (int64_t i = 0; i < width; i++) {
            double scaled = (get(args->x, first + i) - mean) * rstd * (offset + get(args->weight, own + i));
            set(args->y, first + i, scaled + (args->bias ? get(args->bias, own + i) : 0));
        }
        set(args->rstd, row, rstd);
        if (args->mean)
            set(args->mean, row, mean);
    }
}

static void normalize_backward(const layer_norm_backward_args *args, double offset) {
    int64_t width = last_size(args->x);
    for (int64_t row = 0; row < args->rstd->count; row++) {
        int64_t first = row * width, own = row / rows_per_weight(args->weight, args->rstd) * width;
        double mean = args->mean ? get(args->mean, row) : 0, rstd = get(args->rstd, row);
        double along_ones = 0, along_x = 0;
        for (int64_t i = 0; i < width; i++) {
            double grad = get(args->dy, first + i) * (offset + get(args->weight, own + i));
            along_ones += args->mean ? grad / (double)width : 0;
            along_x += grad * (get(args->x, first + i) - mean) * rstd / (double)width;
        }
        for (int64_t i = 0; i < width; i++) {
            double dy = get(args->dy, first + i), normal = (get(args->x, first + i) - mean) * rstd;
            set(args->dx, first + i,
                (dy * (offset + get(args->weight, own + i)) - along_ones - normal * along_x) * rstd);
            if (args->dweight)
                set(args->dweight, own + i, get(args->dweight, own + i) + dy * normal);
        }
    }
}

REFERENCE(layer_norm) {
    normalize(args, 0);
    return NULL;
}

REFERENCE(layer_norm_backward) {
    normalize_backward(args, 0);
    return NULL;
}

REFERENCE(rms_norm) {
    normalize(&(layer_norm_args){args->x, args->weight, NULL, args->eps, args->y, NULL, args->rstd}, args->offset);
    return NULL;
}

REFERENCE(rms_norm_backward) {
    normalize_backward(
        &(layer_norm_backward_args){args->dweight, args->dy, args->x, args->weight, NULL, args->rstd, args->dx},
        args->offset);
    return NULL;
}

REFERENCE(adaptive_norm) {
    normalize(args, 0);
    return NULL;
}

REFERENCE(adaptive_norm_backward) {
    normalize_backward(args, 0);
    return NULL;
}
