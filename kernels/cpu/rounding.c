#include "kernels/cpu/rounding.h"

CPU_BODY(stochastic_round) {
    uint16_t *weights = args->out->data, *remainders = args->remainder ? args->remainder->data : NULL;
    const float *masters = args->x->data;
#pragma omp parallel for num_threads(team_size(context, args->x->count))
    for (int64_t first = 0; first < args->x->count; first += ROUNDING_BLOCK) {
        for (rounding_walk walk = walk_block(&args->keys, first, args->x->count); walk.next < walk.end;) {
            const stretch s = take_stretch(&walk);
            store_master(weights, remainders, s, vec_load_as(RILLE_F32, masters, s.first, s.count));
        }
    }
    return NULL;
}

CPU_BODY(join_master) {
#pragma omp parallel for num_threads(team_size(context, args->master->count))
    for (int64_t first = 0; first < args->master->count; first += ROUNDING_BLOCK) {
        for (rounding_walk walk = walk_block(&args->keys, first, args->master->count); walk.next < walk.end;) {
            const stretch s = take_stretch(&walk);
            vec_store(args->master, s.first, s.count, load_master(args->weight->data, args->remainder->data, s));
        }
    }
    return NULL;
}
