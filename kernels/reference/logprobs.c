#include "kernels/reference/reference.h"

typedef struct {
    const float *logits;
    double temperature, log_total, entropy;
} distribution;

static double logprob(const distribution *d, int64_t id) {
    return d->logits[id] / d->temperature - d->log_total;
}

static distribution distribution_of(tensor logits, tensor temperature, int64_t row) {
    int64_t size = logits->shape[1];
    distribution d = {element_address(logits, row * size), get(temperature, row * temperature->strides[0]), 0, 0};
    double largest = -INFINITY, total = 0;
    for (int64_t id = 0; id < size; id++)
        largest = fmax(largest, d.logits[id] / d.temperature);
    for (int64_t id = 0; id < size; id++)
        total += exp(d.logits[id] / d.temperature - largest);
    d.log_total = largest + log(total);
    for (int64_t id = 0; id < size; id++)
        d.entropy -= isinf(logprob(&d, id)) ? 0 : exp(logprob(&d, id)) * logprob(&d, id);
    return d;
}

REFERENCE(token_logprobs) {
    for (int64_t row = 0; row < args->targets->count; row++) {
        distribution d = distribution_of(args->logits, args->temperature, row);
        set(args->logprobs, row, logprob(&d, get_integer(args->targets, row)));
        set(args->entropy, row, d.entropy);
        int64_t top = 0;
        for (int64_t id = 0; id < args->logits->shape[1]; id++)
            top = d.logits[id] > d.logits[top] ? id : top;
        set(args->scale, 2 * row, d.logits[top]);
        set(args->scale, 2 * row + 1, logprob(&d, top));
    }
    return NULL;
}

REFERENCE(token_logprobs_backward) {
    int64_t size = args->logits->shape[1];
    for (int64_t row = 0; row < args->targets->count; row++) {
        double temperature = get(args->temperature, row * args->temperature->strides[0]);
        distribution d = {element_address(args->logits, row * args->logits->strides[0]), temperature,
                          get(args->scale, 2 * row) / temperature - get(args->scale, 2 * row + 1),
                          get(args->entropy, row)};
        for (int64_t id = 0; id < size; id++) {
            double probability = exp(logprob(&d, id));
            double grad =
                get(args->dlogprobs, row) * ((args->first_id + id == get_integer(args->targets, row)) - probability);
            if (args->dentropy && probability > 0)
                grad -= get(args->dentropy, row) * probability * (logprob(&d, id) + d.entropy);
            set(args->dlogits, row * size + id, grad / d.temperature);
        }
    }
    return NULL;
}
