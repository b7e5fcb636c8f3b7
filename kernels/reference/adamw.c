#include "kernels/reference/reference.h"
#include "kernels/rounding.h"

REFERENCE(adamw) {
    tensor exact = args->master ? args->master : args->weight;
    for (int64_t i = 0; i < args->grad->count; i++) {
        double grad = get(args->grad, i) * args->grad_scale;
        double mean = args->beta1 * get(args->mean, i) + (1 - args->beta1) * grad;
        double variance = args->beta2 * get(args->variance, i) + (1 - args->beta2) * grad * grad;
        double unbiased_mean = mean / (1 - pow(args->beta1, (double)args->step));
        double unbiased_variance = variance / (1 - pow(args->beta2, (double)args->step));
        double weight = get(exact, i) * (1 - args->lr * args->weight_decay) -
                        args->lr * unbiased_mean / (sqrt(unbiased_variance) + args->eps);
        set(args->mean, i, mean);
        set(args->variance, i, variance);
        set(exact, i, weight);
        if (args->master)
            set(args->weight, i, round_stochastically((float)weight, rounding_counter(&args->keys, i)));
    }
    return NULL;
}
