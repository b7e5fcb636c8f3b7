#include "kernels/formulas.h"
#include "kernels/reference/reference.h"

// Where element i of the index points in `table`, an [A, R, B] tensor.
static int64_t indexed_offset(tensor table, tensor index, int64_t i) {
    int64_t inner = index->shape[2], outer = i / (index->shape[1] * inner);
    return (outer * table->shape[1] + get_integer(index, strided_offset(index, i))) * inner + i % inner;
}

REFERENCE(gather) {
    for (int64_t i = 0; i < args->y->count; i++)
        copy_element(args->y, i, args->x, indexed_offset(args->x, args->index, i));
    return NULL;
}

REFERENCE(scatter) {
    tensor out = args->out, x = args->x;
    for (int64_t i = 0; i < x->count; i++) {
        int64_t at = indexed_offset(out, args->index, i), from = strided_offset(x, i);
        if (args->mode == SCATTER_SET)
            copy_element(out, at, x, from);
        else if (is_floating(out->dtype) || is_floating(x->dtype))
            set(out, at, get(out, at) + get(x, from));
        else
            set_integer(out, at, integer_formula(OP_ADD, get_integer(out, at), get_integer(x, from)));
    }
    return NULL;
}
