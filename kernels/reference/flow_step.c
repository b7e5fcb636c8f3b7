#include "kernels/reference/reference.h"

static double mean_of(const flow_terms *terms, tensor latents, tensor velocity, int64_t i) {
    return terms->of_latents * get(latents, i) + terms->of_velocity * get(velocity, i);
}

REFERENCE(flow_step) {
    int64_t count = args->latents->shape[1];
    for (int64_t sample = 0; sample < args->logprobs->count; sample++) {
        const flow_terms *terms = (const flow_terms *)args->terms->data + sample;
        double squares = 0;
        for (int64_t i = sample * count; i < (sample + 1) * count; i++) {
            double mean = mean_of(terms, args->latents, args->velocity, i), draw = get(args->draw, i);
            set(args->next, i, args->is_given ? draw : mean + terms->deviation * draw);
            set(args->clean, i, get(args->latents, i) - terms->sigma * get(args->velocity, i));
            squares += pow((get(args->next, i) - mean) / terms->deviation, 2);
        }
        set(args->logprobs, sample, -squares / 2 / (double)count);
    }
    return NULL;
}

REFERENCE(flow_step_backward) {
    int64_t count = args->latents->shape[1];
    for (int64_t i = 0; i < args->latents->count; i++) {
        const flow_terms *terms = (const flow_terms *)args->terms->data + i / count;
        double gap = get(args->next, i) - mean_of(terms, args->latents, args->velocity, i);
        double dmean = get(args->dlogprobs, i / count) * gap / pow(terms->deviation, 2) / (double)count;
        set(args->dlatents, i, dmean * terms->of_latents);
        set(args->dvelocity, i, dmean * terms->of_velocity);
    }
    return NULL;
}
