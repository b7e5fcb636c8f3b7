#include "kernels/rounding.h"
#include "kernels/reference/reference.h"

REFERENCE(stochastic_round) {
    for (int64_t i = 0; i < args->x->count; i++)
        set(args->out, i, round_stochastically((float)get(args->x, i), rounding_counter(&args->keys, i)));
    return NULL;
}
