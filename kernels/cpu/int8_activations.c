// Quantizes the rows that meet an int8 matrix.
#include "kernels/cpu/int8.h"

// `sum` is that of the rounded values. If it is NaN, so is the scale.
static span span_of(float scale, float sum) {
#ifdef BYTE_DOT_REMOVES_BIAS
    return (span){scale + sum * 0, 0};
#else
    return (span){scale + sum * 0, isnan(sum) ? 0 : -INT8_BIAS * (int32_t)sum};
#endif
}

void quantize_activation(quantized_rows to, tensor x, int64_t row, vec *values) {
    const int64_t depth = round_up(last_size(x), INT8_BLOCK);
    load_rotated(values, x, row);
    const float peak = vec_largest(peaks_of(values, depth, true)), factor = code_factor(peak);
    for (int64_t at = 0; at < depth; to.spans++) {
        vec sums = vec_of(0);
        for (int64_t end = min_i64(depth, at + to.span_length); at < end; at += INT8_BLOCK)
            sums += round_block(to.values + at, values + at / LANES, factor, 0);
        *to.spans = span_of(peak / INT8_LIMIT, vec_sum(sums));
    }
}

// Takes up to LANES blocks, and transposes, which folds the lanes of all of them at once.
static void quantize_blocks(quantized_rows to, const vec *values, int64_t count) {
    vec lanes[LANES] = {0}, peaks = vec_of(0), sums = vec_of(0);
    for (int64_t i = 0; i < count; i++)
        lanes[i] = peaks_of(values + i * BLOCK_VECTORS, INT8_BLOCK, true);
    vec_transpose(lanes);
    for (int i = 0; i < LANES; i++)
        peaks = vec_max(peaks, lanes[i]);
    const vec factors = vec_select(peaks < INT8_LEAST_PEAK, vec_of(0), (float)INT8_LIMIT / peaks);
    const vec scales = peaks / (float)INT8_LIMIT;
    for (int64_t i = 0; i < count; i++)
        lanes[i] = round_block(to.values + i * INT8_BLOCK, values + i * BLOCK_VECTORS, factors[i], 0);
    vec_transpose(lanes);
    for (int i = 0; i < LANES; i++)
        sums += lanes[i];
    for (int64_t i = 0; i < count; i++)
        to.spans[i] = span_of(scales[i], sums[i]);
}

void quantize_gradient(quantized_rows to, tensor x, int64_t row, const float *scales, vec *values) {
    for (int64_t first = 0; first < to.spans_per_row; first += LANES) {
        const int64_t count = min_i64(LANES, to.spans_per_row - first);
        for (int64_t i = 0; i < count; i++) {
            vec block[BLOCK_VECTORS];
            const int64_t at = (first + i) * INT8_BLOCK;
            load_block(block, x->dtype, x->data, row * x->strides[0] + at, last_size(x) - at);
            UNROLLED for (int64_t j = 0; j < BLOCK_VECTORS; j++) {
                values[i * BLOCK_VECTORS + j] = block[j] * vec_read(scales + at + j * LANES);
            }
        }
        quantize_blocks(rows_from(to, 0, first * INT8_BLOCK), values, count);
    }
}
