#include "kernels/cpu/logits.h"

typedef struct {
    const float *logits;
    float largest, coldness;
    double log_total, entropy;
} distribution;

static distribution distribution_of(tensor logits, tensor temperature, int64_t row) {
    int64_t size = logits->shape[1];
    distribution d = {.logits = element_address(logits, row * size)};
    d.largest = largest_logit(d.logits, size);
    d.coldness = (float)(1 / row_value(temperature, row));
    double total = 0, weighted = 0;
    for (int64_t block = 0; block < size; block += SUM_BLOCK) {
        vec weights = vec_of(0), products = vec_of(0);
        for (int64_t at = block; at < min_i64(size, block + SUM_BLOCK); at += LANES) {
            vec scaled = scaled_logits(d.logits, at, size, d.largest, d.coldness), weight = vec_exp_of_negative(scaled);
            weights += weight;
            products = vec_fma(weight, scaled, products);
        }
        total += vec_sum(weights);
        weighted += vec_sum(products);
    }
    d.log_total = log(total);
    d.entropy = d.log_total - weighted / total;
    return d;
}

static double logprob(const distribution *d, int64_t id) {
    return (d->logits[id] - d->largest) * d->coldness - d->log_total;
}

CPU_BODY(token_logprobs) {
#pragma omp parallel for num_threads(team_size(context, args->logits->count))
    for (int64_t row = 0; row < args->targets->count; row++) {
        distribution d = distribution_of(args->logits, args->temperature, row);
        set(args->logprobs, row, logprob(&d, get_integer(args->targets, row)));
        set(args->entropy, row, d.entropy);
        set(args->scale, 2 * row, d.largest);
        set(args->scale, 2 * row + 1, -d.log_total);
    }
    return NULL;
}

CPU_BODY(token_logprobs_backward) {
    int64_t size = args->logits->shape[1];
#pragma omp parallel for num_threads(team_size(context, args->logits->count))
    for (int64_t row = 0; row < args->targets->count; row++) {
        const float *logits = element_address(args->logits, row * args->logits->strides[0]);
        const float largest = (float)get(args->scale, 2 * row), its_logprob = (float)get(args->scale, 2 * row + 1);
        const float coldness = (float)(1 / row_value(args->temperature, row)), entropy = (float)get(args->entropy, row);
        const float dlogprob = (float)get(args->dlogprobs, row) * coldness;
        const float dentropy = args->dentropy ? (float)get(args->dentropy, row) * coldness : 0;
        const int64_t target = get_integer(args->targets, row) - args->first_id;
        const rille_view dlogits = *args->dlogits;
        for (int64_t at = 0; at < size; at += LANES) {
            vec logprobs = scaled_logits(logits, at, size, largest, coldness) + its_logprob;
            vec probabilities = vec_exp_of_negative(logprobs);
            vec grad = probabilities * -dlogprob - probabilities * (logprobs + entropy) * dentropy;
            if (target >= at && target < at + LANES)
                grad = vec_select(vec_first(target - at + 1) ^ vec_first(target - at), grad + dlogprob, grad);
            vec_store(&dlogits, row * size + at, size - at, grad);
        }
    }
    return NULL;
}
