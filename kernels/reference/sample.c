#include <stdlib.h>

#include "kernels/philox.h"
#include "kernels/reference/reference.h"

typedef struct {
    double logit, weight;
    int64_t id;
} candidate;

static int by_id(const void *a, const void *b) {
    return ((const candidate *)a)->id < ((const candidate *)b)->id ? -1 : 1;
}

static int by_rank(const void *a, const void *b) {
    double first = ((const candidate *)a)->logit, second = ((const candidate *)b)->logit;
    return first == second ? by_id(a, b) : first > second ? -1 : 1;
}

// From candidates that are sorted by rank.
static int64_t draw(const sample_args *args, int64_t row, candidate *tokens, int64_t size) {
    double temperature = get(args->temperature, row * args->temperature->strides[0]);
    if (temperature <= 0)
        return tokens[0].id;
    int64_t top_k = get_integer(args->top_k, row * args->top_k->strides[0]);
    size = top_k > 0 ? min_i64(top_k, size) : size;
    double total = 0;
    for (int64_t i = 0; i < size; i++) {
        tokens[i].weight = exp((tokens[i].logit - tokens[0].logit) / temperature);
        total += tokens[i].weight;
    }

    // In f32, as top_p is: 0.3f of ten equal tokens should be three of them.
    float goal = (float)get(args->top_p, row * args->top_p->strides[0]) * (float)total;
    double mass = tokens[0].weight;
    int64_t kept = 1;
    while (kept < size && mass < goal && tokens[kept].weight > 0)
        mass += tokens[kept++].weight;

    qsort(tokens, (size_t)kept, sizeof *tokens, by_id);
    double left = sampling_uniform(args, row) * mass;
    int64_t chosen = 0;
    while (chosen < kept - 1 && left >= tokens[chosen].weight)
        left -= tokens[chosen++].weight;
    return tokens[chosen].id;
}

REFERENCE(sample) {
    int64_t size = args->logits->shape[1];
    candidate *tokens = context->workspace(context, (size_t)size * sizeof *tokens);
    if (!tokens)
        return NO_WORKSPACE;
    for (int64_t row = 0; row < args->ids->count; row++) {
        for (int64_t id = 0; id < size; id++) {
            tokens[id] = (candidate){get(args->logits, row * size + id), 0, id};
            if (isnan(tokens[id].logit))
                return NO_FINITE_MAXIMUM;
        }
        qsort(tokens, (size_t)size, sizeof *tokens, by_rank);
        if (size == 0 || isinf(tokens[0].logit))
            return NO_FINITE_MAXIMUM;
        set_integer(args->ids, row, draw(args, row, tokens, size));
    }
    return NULL;
}
