#include "kernels/cpu/rounding.h"

CPU_BODY(adamw) {
    const float scale = (float)args->grad_scale, eps = (float)args->eps;
    const float mean_rate = (float)(1 - args->beta1), variance_rate = (float)(1 - args->beta2);
    const float step_size = (float)(args->lr / (1 - pow(args->beta1, (double)args->step)));
    const float unbias = (float)(1 / sqrt(1 - pow(args->beta2, (double)args->step)));
    const float decay = (float)(1 - args->lr * args->weight_decay);
    const float *grads = args->grad->data;
    float *means = args->mean->data, *variances = args->variance->data;
    void *weights = args->weight->data;
    uint16_t *remainders = args->remainder ? args->remainder->data : NULL;
#pragma omp parallel for num_threads(team_size(context, args->grad->count))
    for (int64_t first = 0; first < args->grad->count; first += ROUNDING_BLOCK) {
        for (rounding_walk walk = walk_block(&args->keys, first, args->grad->count); walk.next < walk.end;) {
            const stretch s = take_stretch(&walk);
            vec grad = vec_load_as(RILLE_F32, grads, s.first, s.count) * scale;
            vec mean = vec_load_as(RILLE_F32, means, s.first, s.count);
            vec variance = vec_load_as(RILLE_F32, variances, s.first, s.count);
            vec weight =
                remainders ? load_master(weights, remainders, s) : vec_load_as(RILLE_F32, weights, s.first, s.count);
            mean += (grad - mean) * mean_rate;
            variance += (grad * grad - variance) * variance_rate;
            weight = weight * decay - step_size * mean / (vec_sqrt(variance) * unbias + eps);
            vec_store_as(RILLE_F32, means, s.first, s.count, mean);
            vec_store_as(RILLE_F32, variances, s.first, s.count, variance);
            if (remainders)
                store_master(weights, remainders, s, weight);
            else
                vec_store_as(RILLE_F32, weights, s.first, s.count, weight);
        }
    }
    return NULL;
}
