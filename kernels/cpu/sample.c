// Sampling without a sort. Top-k bisects over the bits of the weights; top-p draws again, as signatures.h describes.
#include "kernels/cpu/logits.h"
#include "kernels/philox.h"

// Weights are in [0, 1], with zeros up to a multiple of SUM_BLOCK.
typedef struct {
    float *weights;
    float *masses; // of the candidates in each block
    int64_t blocks;
} row_weights;

// Tokens rank by falling weight, the lower id first among equals. The candidates are those that rank before a limit.
typedef struct {
    float weight;
    int64_t id;
} limit;

static bool ranks_before(float weight, int64_t id, limit last) {
    return weight > last.weight || (weight == last.weight && id < last.id);
}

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

// Sets the blocks' masses, and returns their sum.
static double weigh_candidates(row_weights row, limit last) {
    const float heavier = nextafterf(last.weight, 2);
    double total = 0;
    for (int64_t block = 0; block < row.blocks; block++) {
        const float *weights = row.weights + block * SUM_BLOCK;
        int64_t lower_ids = last.id - block * SUM_BLOCK;
        float mass = measure_block(weights, lower_ids >= SUM_BLOCK ? last.weight : heavier, BY_MASS);
        for (int64_t i = 0; lower_ids < SUM_BLOCK && i < lower_ids; i++)
            mass += weights[i] == last.weight ? last.weight : 0;
        total += row.masses[block] = mass;
    }
    return total;
}

static float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static int64_t count_from(row_weights row, float floor) {
    int64_t count = 0;
    for (int64_t block = 0; block < row.blocks; block++)
        count += (int64_t)measure_block(row.weights + block * SUM_BLOCK, floor, BY_COUNT);
    return count;
}

// The limit that leaves k candidates.
static limit top_k_limit(row_weights row, int64_t k) {
    uint32_t enough = 0, too_high = 0x3f800001; // just above 1
    while (too_high - enough > 1) {
        uint32_t middle = enough + (too_high - enough) / 2;
        int64_t count = count_from(row, float_of(middle));
        if (count == k)
            return (limit){float_of(middle), row.blocks * SUM_BLOCK};
        *(count > k ? &enough : &too_high) = middle;
    }
    limit last = {float_of(enough), 0};
    for (int64_t taken = count_from(row, float_of(too_high)); taken < k; last.id++)
        taken += row.weights[last.id] == last.weight;
    return last;
}

// The candidate at which the running sum of weights, in order of id, passes `left`.
static int64_t pick(row_weights row, limit last, double left) {
    // Should rounding leave something over at the end, a candidate of the last block with any weight takes it.
    int64_t start = 0, chosen = 0;
    for (int64_t block = 0; block < row.blocks; block++) {
        start = row.masses[block] > 0 ? block * SUM_BLOCK : start;
        if (left < row.masses[block])
            break;
        left -= row.masses[block];
    }
    for (int64_t id = start; id < start + SUM_BLOCK && left >= 0; id++) {
        if (row.weights[id] > 0 && ranks_before(row.weights[id], id, last)) {
            chosen = id;
            left -= row.weights[id];
        }
    }
    return chosen;
}

// Sets the weights and the blocks' masses, and returns their sum.
static double weigh_all(row_weights row, const float *logits, int64_t size, float largest, float coldness) {
    double total = 0;
    for (int64_t block = 0; block < row.blocks; block++) {
        vec mass = vec_of(0);
        for (int64_t at = block * SUM_BLOCK; at < (block + 1) * SUM_BLOCK; at += LANES) {
            vec weight = vec_exp_of_negative(scaled_logits(logits, min_i64(at, size), size, largest, coldness));
            vec_write(row.weights + at, weight);
            mass += weight;
        }
        total += row.masses[block] = vec_sum(mass);
    }
    return total;
}

// -1 if the row has no finite maximum.
static int64_t sample_row(const sample_args *args, int64_t index, row_weights row) {
    int64_t size = args->logits->shape[1], id = 0;
    const float *logits = element_address(args->logits, index * size);
    float largest = largest_logit(logits, size), temperature = (float)row_value(args->temperature, index);
    if (!isfinite(largest))
        return -1;
    if (!(temperature >= FLT_MIN)) {
        while (logits[id] != largest)
            id++;
        return id;
    }
    double mass = weigh_all(row, logits, size, largest, fmaxf(1 / temperature, FLT_MIN));
    limit last = {0, 0};
    int64_t top_k = (int64_t)row_value(args->top_k, index);
    if (top_k > 0 && top_k < size) {
        last = top_k_limit(row, top_k);
        mass = weigh_candidates(row, last);
    }
    float top_p = (float)row_value(args->top_p, index), goal = fmaxf(FLT_MIN, top_p * (float)mass);
    // After the goal is set, since top-p counts the mass that min-p drops. The likeliest token has a weight of 1.
    float min_p = (float)row_value(args->min_p, index);
    if (min_p > last.weight) {
        last = (limit){fminf(min_p, 1), row.blocks * SUM_BLOCK};
        mass = weigh_candidates(row, last);
    }
    sampling_stream stream = sampling_stream_of(args->streams->data, index);
    do {
        id = pick(row, last, next_uniform(&stream) * mass);
        last = (limit){row.weights[id], id};
        mass = top_p < 1 ? weigh_candidates(row, last) : 0;
    } while (mass >= goal);
    return id;
}

CPU_BODY(sample) {
    int threads = team_size(context, args->logits->count);
    int64_t blocks = ceil_div(args->logits->shape[1], SUM_BLOCK), failures = 0;
    int64_t per_thread = blocks * SUM_BLOCK + round_up(blocks, 16);
    float *memory = context->workspace(context, (size_t)(threads * per_thread) * sizeof *memory);
    if (!memory)
        return NO_WORKSPACE;
#pragma omp parallel for num_threads(threads) reduction(+ : failures)
    for (int64_t row = 0; row < args->ids->count; row++) {
        float *weights = memory + omp_get_thread_num() * per_thread;
        int64_t id = sample_row(args, row, (row_weights){weights, weights + blocks * SUM_BLOCK, blocks});
        set_integer(args->ids, row, id);
        failures += id < 0;
    }
    return failures ? NO_FINITE_MAXIMUM : NULL;
}
