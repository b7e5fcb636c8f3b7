// RMS norm is layer norm with no mean and no bias, and adaptive norm is that with several weights: all share one loop.
#include "kernels/cpu/cpu.h"

// x - mean, and 0 in the lanes past `count`.
ALWAYS_INLINE vec load_centred(tensor x, int64_t offset, int64_t count, float mean) {
    vec centred = vec_load(x, offset, count) - mean;
    return count < LANES ? vec_select(vec_first(count), centred, vec_of(0)) : centred;
}

static void normalize_row(const layer_norm_args *args, float offset, int64_t row) {
    int64_t width = last_size(args->x), first = row * width;
    int64_t own = row / rows_per_weight(args->weight, args->rstd) * width;
    vec sum = vec_of(0), squares = vec_of(0);
    for (int64_t i = 0; args->mean && i < width; i += LANES)
        sum += vec_load(args->x, first + i, width - i);
    float mean = vec_sum(sum) / (float)width;
    for (int64_t i = 0; i < width; i += LANES) {
        vec centred = load_centred(args->x, first + i, width - i, mean);
        squares = vec_fma(centred, centred, squares);
    }
    float rstd = 1 / sqrtf(vec_sum(squares) / (float)width + (float)args->eps);
    for (int64_t i = 0; i < width; i += LANES) {
        vec y = (vec_load(args->x, first + i, width - i) - mean) * rstd *
                (vec_load(args->weight, own + i, width - i) + offset);
        vec_store(args->y, first + i, width - i, args->bias ? y + vec_load(args->bias, own + i, width - i) : y);
    }
    set(args->rstd, row, rstd);
    if (args->mean)
        set(args->mean, row, mean);
}

static const char *normalize(rille_context *context, const layer_norm_args *args, float offset) {
#pragma omp parallel for num_threads(team_size(context, args->x->count))
    for (int64_t row = 0; row < args->rstd->count; row++)
        normalize_row(args, offset, row);
    return NULL;
}

static void row_backward(const layer_norm_backward_args *args, float offset, int64_t row, int64_t own, float *dweight) {
    int64_t width = last_size(args->x), first = row * width;
    float mean = args->mean ? (float)get(args->mean, row) : 0, rstd = (float)get(args->rstd, row);
    vec sum = vec_of(0), product = vec_of(0);
    for (int64_t i = 0; i < width; i += LANES) {
        vec dy = vec_load(args->dy, first + i, width - i),
            grad = dy * (vec_load(args->weight, own + i, width - i) + offset);
        vec normal = (vec_load(args->x, first + i, width - i) - mean) * rstd;
        sum += grad;
        product = vec_fma(grad, normal, product);
        vec_write(dweight + i, vec_fma(dy, normal, vec_read(dweight + i)));
    }
    float along_ones = args->mean ? vec_sum(sum) / (float)width : 0, along_x = vec_sum(product) / (float)width;
    for (int64_t i = 0; i < width; i += LANES) {
        vec grad = vec_load(args->dy, first + i, width - i) * (vec_load(args->weight, own + i, width - i) + offset);
        vec normal = (vec_load(args->x, first + i, width - i) - mean) * rstd;
        vec_store(args->dx, first + i, width - i, (grad - along_ones - normal * along_x) * rstd);
    }
}

// The weight's gradient is summed per block of rows and then over the blocks in order, whatever the thread count.
enum { BLOCK_ROWS = 32 };

static const char *normalize_backward(rille_context *context, const layer_norm_backward_args *args, float offset) {
    int64_t rows = rows_per_weight(args->weight, args->rstd), blocks_each = ceil_div(rows, BLOCK_ROWS);
    int64_t blocks = args->rstd->count / max_i64(rows, 1) * blocks_each;
    int64_t width = last_size(args->x), stride = round_up(width, LANES);
    float *parts = context->workspace(context, (size_t)(blocks * stride) * sizeof *parts);
    if (!parts)
        return NO_WORKSPACE;
#pragma omp parallel for num_threads(team_size(context, args->x->count))
    for (int64_t block = 0; block < blocks; block++) {
        int64_t sample = block / blocks_each, first = block % blocks_each * BLOCK_ROWS;
        memset(parts + block * stride, 0, (size_t)stride * sizeof *parts);
        for (int64_t row = first; row < min_i64(rows, first + BLOCK_ROWS); row++)
            row_backward(args, offset, sample * rows + row, sample * width, parts + block * stride);
    }
    for (int64_t block = 0; args->dweight && block < blocks; block++) {
        float *dweight = (float *)args->dweight->data + block / blocks_each * width;
        for (int64_t i = 0; i < width; i++)
            dweight[i] += parts[block * stride + i];
    }
    return NULL;
}

CPU_BODY(layer_norm) {
    return normalize(context, args, 0);
}

CPU_BODY(layer_norm_backward) {
    return normalize_backward(context, args, 0);
}

CPU_BODY(rms_norm) {
    return normalize(context, &(layer_norm_args){args->x, args->weight, NULL, args->eps, args->y, NULL, args->rstd},
                     (float)args->offset);
}

CPU_BODY(rms_norm_backward) {
    return normalize_backward(
        context,
        &(layer_norm_backward_args){args->dweight, args->dy, args->x, args->weight, NULL, args->rstd, args->dx},
        (float)args->offset);
}

CPU_BODY(adaptive_norm) {
    return normalize(context, args, 0);
}

CPU_BODY(adaptive_norm_backward) {
    return normalize_backward(context, args, 0);
}
