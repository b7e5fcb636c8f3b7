// Top-k and top-p without a sort: bisection over the bits of the weights finds the smallest one to keep.
#include "kernels/cpu/logits.h"
#include "kernels/philox.h"

// Weights are in [0, 1], with zeros up to a multiple of SUM_BLOCK.
typedef struct {
    float *weights;
    int64_t size;
} row_weights;

typedef enum { BY_COUNT, BY_MASS } measure;

// The number or the sum of the weights in a block that are at least `floor`.
ALWAYS_INLINE float measure_block(const float *weights, float floor, measure by) {
    vec sums[4] = {0};
    for (int64_t at = 0; at < SUM_BLOCK; at += (int64_t)4 * LANES) {
        for (int64_t i = 0; i < 4; i++) {
            vec weight = vec_read(weights + at + i * LANES);
            sums[i] += vec_select(weight >= floor, by == BY_MASS ? weight : vec_of(1), vec_of(0));
        }
    }
    return vec_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

static double measure_row(row_weights row, float floor, measure by) {
    double total = 0;
    for (int64_t block = 0; block < row.size; block += SUM_BLOCK)
        total += measure_block(row.weights + block, floor, by);
    return total;
}

static float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// Keeps tokens by falling weight, the lower id first among equals, while those before them measure less than `goal`.
static void keep_heaviest(row_weights row, double goal, measure by) {
    uint32_t enough = 0, too_high = 0x3f800001; // just above 1
    while (too_high - enough > 1) {
        uint32_t middle = enough + (too_high - enough) / 2;
        if (measure_row(row, float_of(middle), by) >= goal)
            enough = middle;
        else
            too_high = middle;
    }
    float lightest = float_of(enough);
    double before = measure_row(row, float_of(too_high), by);
    for (int64_t id = 0; id < row.size; id++) {
        float weight = row.weights[id];
        if (__builtin_expect(weight == lightest, 0)) {
            row.weights[id] = before < goal ? weight : 0;
            before += by == BY_MASS ? weight : 1;
        } else {
            row.weights[id] = weight * (float)(weight > lightest);
        }
    }
}

static int64_t pick(row_weights row, double uniform) {
    double left = uniform * measure_row(row, 0, BY_MASS);
    // Should rounding leave something over at the end, the last token with any weight takes it.
    int64_t start = 0, chosen = 0;
    for (int64_t block = 0; block < row.size; block += SUM_BLOCK) {
        double mass = measure_block(row.weights + block, 0, BY_MASS);
        start = mass > 0 ? block : start;
        if (left < mass)
            break;
        left -= mass;
    }
    for (int64_t id = start; id < start + SUM_BLOCK && left >= 0; id++) {
        chosen = row.weights[id] > 0 ? id : chosen;
        left -= row.weights[id];
    }
    return chosen;
}

// -1 if the row has no finite maximum.
static int64_t sample_row(const sample_args *args, int64_t index, row_weights row) {
    int64_t size = args->logits->shape[1];
    const float *logits = element_address(args->logits, index * size);
    float largest = largest_logit(logits, size), temperature = (float)row_value(args->temperature, index);
    if (!isfinite(largest))
        return -1;
    if (!(temperature >= FLT_MIN)) {
        int64_t id = 0;
        while (logits[id] != largest)
            id++;
        return id;
    }
    for (int64_t at = 0; at < row.size; at += LANES) {
        vec weight = at < size ? vec_exp(scaled_logits(logits, at, size, largest, 1 / temperature)) : vec_of(0);
        vec_write(row.weights + at, weight);
    }
    double top_k = row_value(args->top_k, index);
    float top_p = (float)row_value(args->top_p, index);
    if (top_k > 0 && top_k < (double)size)
        keep_heaviest(row, top_k, BY_COUNT);
    if (top_p < 1)
        keep_heaviest(row, fmaxf(FLT_MIN, top_p * (float)measure_row(row, 0, BY_MASS)), BY_MASS);
    return pick(row, sampling_uniform(args, index));
}

CPU_BODY(sample) {
    int threads = team_size(context, args->logits->count);
    int64_t padded = round_up(args->logits->shape[1], SUM_BLOCK), failures = 0;
    float *weights = context->workspace(context, (size_t)(threads * padded) * sizeof *weights);
    if (!weights)
        return NO_WORKSPACE;
#pragma omp parallel for num_threads(threads) reduction(+ : failures)
    for (int64_t row = 0; row < args->ids->count; row++) {
        int64_t id = sample_row(args, row, (row_weights){weights + omp_get_thread_num() * padded, padded});
        set_integer(args->ids, row, id);
        failures += id < 0;
    }
    return failures ? NO_FINITE_MAXIMUM : NULL;
}
