#include "kernels/formulas.h"
#include "kernels/reference/reference.h"

REFERENCE(swiglu) {
    for (int64_t i = 0; i < args->y->count; i++)
        set(args->y, i, get(args->gate, i) * sigmoid(get(args->gate, i)) * get(args->up, i));
    return NULL;
}

REFERENCE(swiglu_backward) {
    for (int64_t i = 0; i < args->dy->count; i++) {
        double dy = get(args->dy, i), gate = get(args->gate, i), open = sigmoid(gate);
        set(args->dgate, i, dy * get(args->up, i) * open * (1 + gate * (1 - open)));
        set(args->dup, i, dy * gate * open);
    }
    return NULL;
}

REFERENCE(geglu) {
    for (int64_t i = 0; i < args->y->count; i++)
        set(args->y, i, unary_formula(OP_GELU, get(args->gate, i)) * get(args->up, i));
    return NULL;
}

REFERENCE(geglu_backward) {
    for (int64_t i = 0; i < args->dy->count; i++) {
        double dy = get(args->dy, i), gate = get(args->gate, i);
        set(args->dgate, i, dy * get(args->up, i) * unary_formula(OP_GELU_SLOPE, gate));
        set(args->dup, i, dy * unary_formula(OP_GELU, gate));
    }
    return NULL;
}
