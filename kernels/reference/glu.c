#include "kernels/formulas.h"
#include "kernels/reference/reference.h"

static double at(tensor t, int64_t index) {
    return get(t, strided_offset(t, index));
}

REFERENCE(swiglu) {
    for (int64_t i = 0; i < args->y->count; i++)
        set(args->y, i, at(args->gate, i) * sigmoid(at(args->gate, i)) * at(args->up, i));
    return NULL;
}

REFERENCE(swiglu_backward) {
    for (int64_t i = 0; i < args->dy->count; i++) {
        double dy = get(args->dy, i), gate = at(args->gate, i), open = sigmoid(gate);
        set(args->dgate, i, dy * at(args->up, i) * open * (1 + gate * (1 - open)));
        set(args->dup, i, dy * gate * open);
    }
    return NULL;
}

REFERENCE(geglu) {
    for (int64_t i = 0; i < args->y->count; i++)
        set(args->y, i, unary_formula(OP_GELU, at(args->gate, i)) * at(args->up, i));
    return NULL;
}

REFERENCE(geglu_backward) {
    for (int64_t i = 0; i < args->dy->count; i++) {
        double dy = get(args->dy, i), gate = at(args->gate, i);
        set(args->dgate, i, dy * at(args->up, i) * unary_formula(OP_GELU_SLOPE, gate));
        set(args->dup, i, dy * unary_formula(OP_GELU, gate));
    }
    return NULL;
}
