#include "kernels/cpu/rounding.h"

CPU_BODY(adamw) {
    const float scale = (float)args->grad_scale, eps = (float)args->eps;
    const float mean_rate = (float)(1 - args->beta1), variance_rate = (float)(1 - args->beta2);
    const float step_size = (float)(args->lr / (1 - pow(args->beta1, (double)args->step)));
    const float unbias = (float)(1 / sqrt(1 - pow(args->beta2, (double)args->step)));
    const float decay = (float)(1 - args->lr * args->weight_decay);
    const float *grads = args->grad->data;
    float *means = args->mean->data, *variances = args->variance->data;
    const rille_view exact = args->master ? *args->master : *args->weight;
#pragma omp parallel for num_threads(team_size(context, exact.count)) firstprivate(exact)
    for (int64_t first = 0; first < exact.count; first += ROUNDING_BLOCK) {
        const int64_t end = min_i64(first + ROUNDING_BLOCK, exact.count);
        for (int64_t i = first; i < end; i += LANES) {
            vec grad = vec_load_as(RILLE_F32, grads, i, end - i) * scale;
            vec mean = vec_load_as(RILLE_F32, means, i, end - i);
            vec variance = vec_load_as(RILLE_F32, variances, i, end - i);
            mean += (grad - mean) * mean_rate;
            variance += (grad * grad - variance) * variance_rate;
            vec weight = vec_load(&exact, i, end - i) * decay - step_size * mean / (vec_sqrt(variance) * unbias + eps);
            vec_store_as(RILLE_F32, means, i, end - i, mean);
            vec_store_as(RILLE_F32, variances, i, end - i, variance);
            vec_store(&exact, i, end - i, weight);
        }
        if (args->master)
            round_block(args->weight, args->master, first, end, &args->keys);
    }
    return NULL;
}
