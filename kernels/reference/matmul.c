#include "kernels/fusion.h"
#include "kernels/reference/reference.h"

static int64_t offset(tensor t, int64_t batch, int64_t row, int64_t column) {
    return batch * t->strides[0] + row * t->strides[1] + column * t->strides[2];
}

// With that layer's stretch of a's row.
static double dot(tensor a, int64_t layer, tensor b, int64_t batch, int64_t m, int64_t n) {
    double sum = 0;
    for (int64_t k = 0; a && k < b->shape[1]; k++)
        sum += get(a, offset(a, batch, m, layer * b->shape[1] + k)) * get(b, offset(b, batch, k, n));
    return sum;
}

REFERENCE(matmul) {
    tensor out = args->out;
    for (int64_t batch = 0; batch < out->shape[0]; batch++) {
        for (int64_t m = 0; m < out->shape[1]; m++) {
            for (int64_t n = 0; n < out->shape[2]; n++) {
                double sum = args->addend ? get(args->addend, offset(args->addend, batch, m, n)) : 0;
                sum += dot(args->low, layer_at(args->layers, n), args->up, batch, m, n);
                sum += dot(args->a, 0, args->b, batch, m, n) * (args->scale != 0 ? args->scale : 1);
                set(out, offset(out, batch, m, n), sum);
            }
        }
    }
    return NULL;
}
