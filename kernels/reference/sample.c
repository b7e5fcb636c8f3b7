#include <float.h>
#include <stdlib.h>

#include "kernels/philox.h"
#include "kernels/reference/reference.h"

typedef struct {
    double logit, weight;
    int64_t id, rank;
} candidate;

static int by_id(const void *a, const void *b) {
    return ((const candidate *)a)->id < ((const candidate *)b)->id ? -1 : 1;
}

static int by_rank(const void *a, const void *b) {
    double first = ((const candidate *)a)->logit, second = ((const candidate *)b)->logit;
    return first == second ? by_id(a, b) : first > second ? -1 : 1;
}

// One of the tokens whose rank is below `ranks`, by weight.
static const candidate *pick(const candidate *tokens, int64_t size, int64_t ranks, double uniform) {
    double mass = 0;
    for (int64_t i = 0; i < size; i++)
        mass += tokens[i].rank < ranks ? tokens[i].weight : 0;
    const candidate *chosen = tokens;
    double left = uniform * mass;
    for (int64_t i = 0; i < size && left >= 0; i++) {
        if (tokens[i].rank < ranks && tokens[i].weight > 0) {
            chosen = &tokens[i];
            left -= tokens[i].weight;
        }
    }
    return chosen;
}

// From candidates that are sorted by rank.
static int64_t draw(const sample_args *args, int64_t row, candidate *tokens, int64_t size) {
    double temperature = get(args->temperature, row * args->temperature->strides[0]);
    if (!(temperature > 0))
        return tokens[0].id;
    temperature = fmin(temperature, FLT_MAX); // or a masked token's weight would be NaN
    int64_t top_k = get_integer(args->top_k, row * args->top_k->strides[0]);
    size = top_k > 0 ? min_i64(top_k, size) : size;
    double total = 0;
    for (int64_t i = 0; i < size; i++) {
        tokens[i].weight = exp((tokens[i].logit - tokens[0].logit) / temperature);
        tokens[i].rank = i;
        total += tokens[i].weight;
    }

    // In f32, as top_p is: 0.3f of ten equal tokens should be three of them.
    float goal = (float)get(args->top_p, row * args->top_p->strides[0]) * (float)total;
    double mass = tokens[0].weight;
    int64_t kept = 1;
    while (kept < size && mass < goal && tokens[kept].weight > 0)
        mass += tokens[kept++].weight;
    kept = get(args->top_p, row * args->top_p->strides[0]) < 1 ? kept : size;

    // The likeliest token has a weight of 1.
    float min_p = (float)get(args->min_p, row * args->min_p->strides[0]);
    while (tokens[size - 1].logit < tokens[0].logit && (float)tokens[size - 1].weight < min_p)
        size--;

    qsort(tokens, (size_t)size, sizeof *tokens, by_id);
    sampling_stream stream = sampling_stream_of(args->streams->data, row);
    const candidate *chosen = pick(tokens, size, size, next_uniform(&stream));
    while (chosen->rank >= kept)
        chosen = pick(tokens, size, chosen->rank, next_uniform(&stream));
    return chosen->id;
}

REFERENCE(sample) {
    int64_t size = args->logits->shape[1];
    candidate *tokens = context->workspace(context, (size_t)size * sizeof *tokens);
    if (!tokens)
        return NO_WORKSPACE;
    for (int64_t row = 0; row < args->ids->count; row++) {
        for (int64_t id = 0; id < size; id++) {
            tokens[id] = (candidate){get(args->logits, row * size + id), 0, id, 0};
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
