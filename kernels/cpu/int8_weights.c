// Between a matrix of floats and its int8 form.
#include "kernels/cpu/int8.h"

static void quantize_output(const int8_quantize_args *args, int64_t row, vec *values) {
    int64_t inputs = last_size(args->codes);
    if (row < args->weight->shape[0])
        load_rotated(values, args->weight, row);
    else
        memset(values, 0, (size_t)inputs * sizeof(float));
    float peak = vec_largest(peaks_of(values, inputs, false)), factor = code_factor(peak);
    vec sums = vec_of(0);
    uint8_t *codes = element_address(args->codes, code_offset(inputs, row, 0));
    for (int64_t first = 0; first < inputs; first += INT8_BLOCK) {
        uint8_t bytes[INT8_BLOCK];
        sums += round_block(bytes, values + first / LANES, factor, INT8_BIAS);
        UNROLLED for (int i = 0; i < INT8_BLOCK; i += 4) {
            memcpy(codes + (first + i) * INT8_BLOCK, bytes + i, 4);
        }
    }
    set(args->scales, row, peak / INT8_LIMIT / INT8_BLOCK + vec_sum(sums) * 0);
}

CPU_BODY(int8_quantize) {
    int threads = team_size(context, args->codes->count);
    int64_t vectors = last_size(args->codes) / LANES;
    vec *scratch = context->workspace(context, (size_t)(threads * vectors) * sizeof(vec));
    if (!scratch)
        return NO_WORKSPACE;
#pragma omp parallel for num_threads(threads) schedule(dynamic, INT8_BLOCK)
    for (int64_t row = 0; row < args->codes->shape[0]; row++)
        quantize_output(args, row, scratch + omp_get_thread_num() * vectors);
    return NULL;
}

CPU_BODY(int8_rows) {
    int64_t inputs = last_size(args->codes), width = last_size(args->out);
#pragma omp parallel for num_threads(team_size(context, args->out->count))
    for (int64_t row = 0; row < args->ids->count; row++) {
        int64_t id = get_integer(args->ids, row);
        const uint8_t *codes = element_address(args->codes, code_offset(inputs, id, 0));
        for (int64_t first = 0; first < inputs; first += INT8_BLOCK) {
            vec block[BLOCK_VECTORS];
            for (int i = 0; i < INT8_BLOCK; i++)
                block[i / LANES][i % LANES] = (float)(codes[code_offset(inputs, 0, first + i)] - INT8_BIAS);
            rotate_vectors(block);
            for (int i = 0; i < BLOCK_VECTORS; i++)
                block[i] *= (float)get(args->scales, id);
            store_block(args->out->dtype, args->out->data, row * width + first, width - first, block);
        }
    }
    return NULL;
}
