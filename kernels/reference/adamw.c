#include "kernels/reference/reference.h"
#include "kernels/rounding.h"

REFERENCE(adamw) {
    uint16_t *weights = args->weight->data, *remainders = args->remainder ? args->remainder->data : NULL;
    for (int64_t i = 0; i < args->grad->count; i++) {
        double grad = get(args->grad, i) * args->grad_scale;
        double mean = args->beta1 * get(args->mean, i) + (1 - args->beta1) * grad;
        double variance = args->beta2 * get(args->variance, i) + (1 - args->beta2) * grad * grad;
        double unbiased_mean = mean / (1 - pow(args->beta1, (double)args->step));
        double unbiased_variance = variance / (1 - pow(args->beta2, (double)args->step));
        uint32_t counter = rounding_counter(&args->keys, i);
        double before = remainders ? joined_master(weights[i], remainders[i], counter) : get(args->weight, i);
        double weight = before * (1 - args->lr * args->weight_decay) -
                        args->lr * unbiased_mean / (sqrt(unbiased_variance) + args->eps);
        set(args->mean, i, mean);
        set(args->variance, i, variance);
        if (remainders) {
            master_parts parts = split_master((float)weight, counter);
            weights[i] = parts.weight;
            remainders[i] = parts.remainder;
        } else {
            set(args->weight, i, weight);
        }
    }
    return NULL;
}
