#include "kernels/reference/reference.h"

// Each advantage as the discounted sum of the errors that follow it.
REFERENCE(gae) {
    for (int64_t i = 0; i < args->bootstrap->count; i++) {
        int64_t end = get_integer(args->cu_seqlens, i + 1);
        for (int64_t t = get_integer(args->cu_seqlens, i); t < end; t++) {
            double advantage = 0, discount = 1;
            for (int64_t later = t; later < end; later++) {
                bool has_next = later + 1 < end || get_integer(args->bootstrap, i);
                double next = has_next ? get(args->values, later + i + 1) : 0;
                advantage += discount * (get(args->rewards, later) + args->gamma * next - get(args->values, later + i));
                discount *= args->gamma * args->lambda;
            }
            set(args->advantages, t, advantage);
            set(args->returns, t, advantage + get(args->values, t + i));
        }
    }
    return NULL;
}
