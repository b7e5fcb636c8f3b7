#include "kernels/reference/reference.h"

static int64_t offset(tensor t, int64_t batch, int64_t row, int64_t column) {
    return batch * t->strides[0] + row * t->strides[1] + column * t->strides[2];
}

REFERENCE(matmul) {
    tensor out = args->out;
    for (int64_t batch = 0; batch < out->shape[0]; batch++) {
        for (int64_t m = 0; m < out->shape[1]; m++) {
            for (int64_t n = 0; n < out->shape[2]; n++) {
                double sum = args->addend ? get(args->addend, offset(args->addend, batch, m, n)) : 0;
                for (int64_t k = 0; k < args->a->shape[2]; k++)
                    sum += get(args->a, offset(args->a, batch, m, k)) * get(args->b, offset(args->b, batch, k, n));
                set(out, offset(out, batch, m, n), sum);
            }
        }
    }
    return NULL;
}

// This set's matmul reads b itself, so its packed form is all zeros.
REFERENCE(pack_matrix) {
    for (int64_t i = 0; i < args->packed->count; i++)
        set(args->packed, i, 0);
    return NULL;
}
