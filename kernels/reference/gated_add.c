#include "kernels/reference/reference.h"

REFERENCE(gated_add) {
    int64_t tokens = args->x->shape[1], width = args->x->shape[2];
    for (int64_t i = 0; i < args->y->count; i++) {
        double gate = get(args->gate, i / width / tokens * width + i % width);
        set(args->y, i, get(args->residual, i) + gate * get(args->x, i));
    }
    return NULL;
}

REFERENCE(gated_add_backward) {
    int64_t tokens = args->x->shape[1], width = args->x->shape[2];
    for (int64_t gate = 0; gate < args->gate->count; gate++) {
        double sum = 0;
        for (int64_t token = 0; token < tokens; token++) {
            int64_t i = (gate / width * tokens + token) * width + gate % width;
            sum += get(args->dy, i) * get(args->x, i);
            set(args->dx, i, get(args->dy, i) * get(args->gate, gate));
        }
        set(args->dgate, gate, sum);
    }
    return NULL;
}
