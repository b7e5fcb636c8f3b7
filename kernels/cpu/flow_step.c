#include "kernels/cpu/cpu.h"

// f32 sums run over a block at most, and blocks add up in double.
enum { BLOCK = 32 * LANES };

ALWAYS_INLINE vec mean_of(flow_terms terms, vec latents, vec velocity) {
    return vec_fma(latents, vec_of(terms.of_latents), velocity * terms.of_velocity);
}

// Returns the sum of the squares of next - mean.
static float step_block(const flow_step_args *args, flow_terms terms, int64_t first, int64_t count) {
    vec squares = vec_of(0);
    for (int64_t at = first, left = count; left > 0; at += LANES, left -= LANES) {
        vec latents = vec_load(args->latents, at, left), velocity = vec_load(args->velocity, at, left);
        vec mean = mean_of(terms, latents, velocity), draw = vec_load(args->draw, at, left);
        vec next = args->is_given ? draw : vec_fma(draw, vec_of(terms.deviation), mean);
        vec_store(args->next, at, left, next);
        vec_store(args->clean, at, left, vec_fma(velocity, vec_of(-terms.sigma), latents));
        squares = vec_fma(next - mean, next - mean, squares);
    }
    return vec_sum(squares);
}

CPU_BODY(flow_step) {
    int64_t count = args->latents->shape[1];
#pragma omp parallel for num_threads(team_size(context, args->latents->count))
    for (int64_t sample = 0; sample < args->logprobs->count; sample++) {
        const flow_terms terms = ((const flow_terms *)args->terms->data)[sample];
        double squares = 0;
        for (int64_t first = 0; first < count; first += BLOCK)
            squares += step_block(args, terms, sample * count + first, min_i64(BLOCK, count - first));
        set(args->logprobs, sample, -squares / (2.0 * terms.deviation * terms.deviation * (double)count));
    }
    return NULL;
}

CPU_BODY(flow_step_backward) {
    int64_t count = args->latents->shape[1];
#pragma omp parallel for num_threads(team_size(context, args->latents->count))
    for (int64_t sample = 0; sample < args->dlogprobs->count; sample++) {
        const flow_terms terms = ((const flow_terms *)args->terms->data)[sample];
        float scale = (float)(get(args->dlogprobs, sample) / terms.deviation / terms.deviation / (double)count);
        for (int64_t at = sample * count, left = count; left > 0; at += LANES, left -= LANES) {
            vec mean = mean_of(terms, vec_load(args->latents, at, left), vec_load(args->velocity, at, left));
            vec dmean = (vec_load(args->next, at, left) - mean) * scale;
            vec_store(args->dlatents, at, left, dmean * terms.of_latents);
            vec_store(args->dvelocity, at, left, dmean * terms.of_velocity);
        }
    }
    return NULL;
}
