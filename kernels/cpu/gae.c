#include "kernels/cpu/cpu.h"

CPU_BODY(gae) {
    const float *rewards = args->rewards->data;
    float *advantages = args->advantages->data, *returns = args->returns->data;
    const int32_t *offsets = args->cu_seqlens->data;
    const double gamma = args->gamma, decay = args->gamma * args->lambda;
#pragma omp parallel for num_threads(team_size(context, args->rewards->count)) schedule(guided)
    for (int64_t i = 0; i < args->bootstrap->count; i++) {
        const float *values = (const float *)args->values->data + i;
        double advantage = 0, next = get_integer(args->bootstrap, i) ? values[offsets[i + 1]] : 0;
        for (int64_t t = offsets[i + 1] - 1; t >= offsets[i]; t--) {
            advantage = (rewards[t] + gamma * next - values[t]) + decay * advantage;
            next = values[t];
            advantages[t] = (float)advantage;
            returns[t] = (float)(advantage + next);
        }
    }
    return NULL;
}
