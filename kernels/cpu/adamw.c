#include "kernels/cpu/cpu.h"

CPU_BODY(adamw) {
    const float scale = (float)args->grad_scale, eps = (float)args->eps;
    const float mean_rate = (float)(1 - args->beta1), variance_rate = (float)(1 - args->beta2);
    const float step_size = (float)(args->lr / (1 - pow(args->beta1, (double)args->step)));
    const float unbias = (float)(1 / sqrt(1 - pow(args->beta2, (double)args->step)));
    const float decay = (float)(1 - args->lr * args->weight_decay);
    const float *grads = args->grad->data;
    float *means = args->mean->data, *variances = args->variance->data;
    const rille_view weights = *args->weight, exact = args->master ? *args->master : weights;
    const int64_t count = weights.count;
#pragma omp parallel for num_threads(team_size(context, count))
    for (int64_t i = 0; i < count; i += LANES) {
        vec grad = vec_load_as(RILLE_F32, grads, i, count - i) * scale;
        vec mean = vec_load_as(RILLE_F32, means, i, count - i);
        vec variance = vec_load_as(RILLE_F32, variances, i, count - i);
        mean += (grad - mean) * mean_rate;
        variance += (grad * grad - variance) * variance_rate;
        vec weight = vec_load(&exact, i, count - i) * decay - step_size * mean / (vec_sqrt(variance) * unbias + eps);
        vec_store_as(RILLE_F32, means, i, count - i, mean);
        vec_store_as(RILLE_F32, variances, i, count - i, variance);
        vec_store(&exact, i, count - i, weight);
        if (exact.data != weights.data)
            vec_store(&weights, i, count - i, weight);
    }
    return NULL;
}
