#include "kernels/rounding.h"
#include "kernels/reference/reference.h"

REFERENCE(stochastic_round) {
    for (int64_t i = 0; i < args->x->count; i++) {
        master_parts parts = split_master((float)get(args->x, i), rounding_counter(&args->keys, i));
        ((uint16_t *)args->out->data)[i] = parts.weight;
        if (args->remainder)
            ((uint16_t *)args->remainder->data)[i] = parts.remainder;
    }
    return NULL;
}

REFERENCE(join_master) {
    const uint16_t *weights = args->weight->data, *remainders = args->remainder->data;
    for (int64_t i = 0; i < args->master->count; i++)
        set(args->master, i, joined_master(weights[i], remainders[i], rounding_counter(&args->keys, i)));
    return NULL;
}
