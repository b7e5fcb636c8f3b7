#include "kernels/int8.h"
#include "kernels/fusion.h"
#include "kernels/reference/reference.h"

static int code_at(tensor codes, int64_t first, int64_t output, int64_t input) {
    return (int)get_integer(codes, first + code_offset(last_size(codes), output, input)) - INT8_BIAS;
}

// A matrix's row with zeros after it. A row past the last is all zeros.
static void read_row(float *values, int64_t count, tensor matrix, int64_t row) {
    for (int64_t i = 0; i < count; i++) {
        bool is_inside = row < matrix->shape[0] && i < matrix->shape[1];
        values[i] = is_inside ? (float)get(matrix, row * matrix->strides[0] + i) : 0;
    }
}

static void rotate(float *values, int64_t count) {
    for (int64_t first = 0; first < count; first += INT8_BLOCK)
        rotate_block(values + first);
}

// Rounds the values to whole numbers in place, and gives their scale. That is NaN if one is not finite.
static float quantize(float *values, int64_t count, bool limits_pairs) {
    float peak = 0, poison = 0;
    for (int64_t i = 0; i < count; i++) {
        peak = fmaxf(peak, fabsf(values[i]));
        if (limits_pairs)
            peak = fmaxf(peak, fabsf(values[i] + values[i ^ 1]));
        poison += values[i] * 0;
    }
    for (int64_t i = 0; i < count; i++)
        values[i] = nearbyintf(values[i] * code_factor(peak));
    return peak / INT8_LIMIT + poison;
}

REFERENCE(int8_quantize) {
    int64_t inputs = last_size(args->codes);
    float *values = context->workspace(context, (size_t)inputs * sizeof(float));
    if (!values)
        return NO_WORKSPACE;
    for (int64_t row = 0; row < args->codes->shape[0]; row++) {
        read_row(values, inputs, args->weight, row);
        rotate(values, inputs);
        set(args->scales, row, quantize(values, inputs, false) / INT8_BLOCK);
        for (int64_t i = 0; i < inputs; i++)
            set(args->codes, code_offset(inputs, row, i), values[i] + INT8_BIAS);
    }
    return NULL;
}

REFERENCE(int8_rows) {
    int64_t width = last_size(args->out);
    for (int64_t row = 0; row < args->ids->count; row++) {
        int64_t id = get_integer(args->ids, row);
        for (int64_t first = 0; first < width; first += INT8_BLOCK) {
            float values[INT8_BLOCK];
            for (int i = 0; i < INT8_BLOCK; i++)
                values[i] = (float)code_at(args->codes, 0, id, first + i);
            rotate_block(values);
            for (int64_t i = 0; i < min_i64(INT8_BLOCK, width - first); i++)
                set(args->out, row * width + first + i, values[i] * (float)get(args->scales, id));
        }
    }
    return NULL;
}

// One row of x · Wᵀ. `x` is used up.
static void multiply_forward(float *y, float *x, const int8_matmul_args *args, int64_t expert) {
    int64_t outputs = args->codes->shape[1], inputs = args->codes->shape[2];
    rotate(x, inputs);
    double scale = quantize(x, inputs, true);
    for (int64_t n = 0; n < outputs; n++) {
        double sum = 0;
        for (int64_t k = 0; k < inputs; k++)
            sum += (double)x[k] * code_at(args->codes, expert * outputs * inputs, n, k);
        y[n] = (float)(sum * scale * get(args->scales, expert * outputs + n));
    }
}

// One row of x · W. The weight's scales lie along the depth, so they go into x.
static void multiply_backward(float *y, float *x, const int8_matmul_args *args, int64_t expert) {
    int64_t outputs = args->codes->shape[1], inputs = args->codes->shape[2];
    for (int64_t n = 0; n < outputs; n++)
        x[n] *= (float)get(args->scales, expert * outputs + n);
    for (int64_t first = 0; first < outputs; first += INT8_BLOCK) {
        float scale = quantize(x + first, INT8_BLOCK, true);
        for (int64_t n = first; n < first + INT8_BLOCK; n++)
            x[n] *= scale;
    }
    for (int64_t k = 0; k < inputs; k++) {
        double sum = 0;
        for (int64_t n = 0; n < outputs; n++)
            sum += (double)x[n] * code_at(args->codes, expert * outputs * inputs, n, k);
        y[k] = (float)sum;
    }
    rotate(y, inputs);
}

REFERENCE(int8_matmul) {
    tensor out = args->out, up = args->up;
    int64_t longest = max_i64(args->codes->shape[1], args->codes->shape[2]);
    float *x = context->workspace(context, 2 * (size_t)longest * sizeof(float));
    if (!x)
        return NO_WORKSPACE;
    float *y = x + longest;
    for (int64_t row = 0; row < out->shape[0]; row++) {
        read_row(x, longest, args->x, row / (out->shape[0] / args->x->shape[0]));
        int64_t expert = args->experts ? get_integer(args->experts, row) : 0;
        (args->backward ? multiply_backward : multiply_forward)(y, x, args, expert);
        for (int64_t column = 0; column < out->shape[1]; column++) {
            double sum = y[column] + (args->addend ? get(args->addend, row * args->addend->strides[0] + column) : 0);
            int64_t low = up ? row * last_size(args->low) + layer_at(args->layers, column) * up->shape[0] : 0;
            for (int64_t i = 0; up && i < up->shape[0]; i++)
                sum += get(args->low, low + i) * get(up, i * up->strides[0] + column * up->strides[1]);
            set(out, row * out->strides[0] + column, sum);
        }
    }
    return NULL;
}
