#include "kernels/formulas.h"
#include "kernels/philox.h"
#include "kernels/reference/reference.h"

REFERENCE(copy) {
    for (int64_t i = 0; i < args->out->count; i++)
        copy_element(args->out, strided_offset(args->out, i), args->x, strided_offset(args->x, i));
    return NULL;
}

REFERENCE(unary) {
    for (int64_t i = 0; i < args->y->count; i++)
        set(args->y, i, unary_formula(args->op, get(args->x, strided_offset(args->x, i))));
    return NULL;
}

REFERENCE(binary) {
    for (int64_t i = 0; i < args->out->count; i++) {
        int64_t out = strided_offset(args->out, i), a = strided_offset(args->a, i), b = strided_offset(args->b, i);
        if (is_integer_binary(args))
            set_integer(args->out, out, integer_formula(args->op, get_integer(args->a, a), get_integer(args->b, b)));
        else
            set(args->out, out, binary_formula(args->op, (float)get(args->a, a), (float)get(args->b, b)));
    }
    return NULL;
}

REFERENCE(gelu_backward) {
    for (int64_t i = 0; i < args->dx->count; i++)
        set(args->dx, i, get(args->dy, i) * unary_formula(OP_GELU_SLOPE, get(args->x, i)));
    return NULL;
}

REFERENCE(where) {
    for (int64_t i = 0; i < args->y->count; i++) {
        tensor chosen = get_integer(args->condition, strided_offset(args->condition, i)) ? args->a : args->b;
        copy_element(args->y, i, chosen, strided_offset(chosen, i));
    }
    return NULL;
}

REFERENCE(random) {
    for (int64_t i = 0; i < args->out->count; i++)
        set(args->out, i, random_element(args, args->out->dtype, i));
    return NULL;
}
