// Chooses between cuBLASLt and our own GEMM. The choice never depends on the number of rows.
#include "kernels/cuda/matmul.cuh"
#include "kernels/fusion.h"

Matrix matrix_of(tensor t) {
    if (!t)
        return {t, true, 0, 0, 0, 0, true};
    bool is_by_rows = t->strides[2] == 1 || t->shape[2] == 1;
    int outer = is_by_rows ? 1 : 2, inner = 3 - outer;
    Matrix matrix = {t, is_by_rows, t->shape[outer], t->shape[inner], t->strides[outer], t->strides[0], false};
    int64_t per_load = 16 / dtype_size(t->dtype);
    matrix.is_wide = is_wide_address(t->data) && (matrix.lines == 1 || matrix.line_stride % per_load == 0) &&
                     (t->shape[0] == 1 || matrix.batch_stride % per_load == 0);
    return matrix;
}

static const char *multiply(rille_context *context, tensor out, tensor a, tensor b, tensor addend) {
    const int64_t *shape = out->shape;
    Product product = {matrix_of(out), matrix_of(a), matrix_of(b), matrix_of(addend),
                       shape[0],       shape[1],     shape[2],     a->shape[2]};
    // A weight's gradient, whose `a` is transposed, has no rows to keep alike.
    bool is_done = false;
    if (!device_of(context)->uses_own_gemm || !product.a.is_by_rows)
        TRY(blas_gemm(context, product, &is_done));
    return is_done ? nullptr : own_gemm(context, product);
}

static rille_view columns_of(tensor t, int64_t first, int64_t count) {
    rille_view part = *t;
    part.data = element_address(t, first * t->strides[2]);
    part.shape[2] = count;
    part.count = t->shape[0] * t->shape[1] * count;
    return part;
}

// cuBLASLt takes one pair of operands, so LoRA's terms go through `out`, and are rounded there.
CUDA_BODY(matmul) {
    if (args->out->count == 0)
        return nullptr;
    for (int64_t first = 0, count = 0; args->low && first < last_size(args->out); first += count) {
        const int64_t rank = args->up->shape[1];
        count = left_in_layer(args->layers, first, last_size(args->out) - first);
        const rille_view out = columns_of(args->out, first, count), up = columns_of(args->up, first, count);
        const rille_view low = columns_of(args->low, layer_at(args->layers, first) * rank, rank);
        const rille_view addend = args->addend ? columns_of(args->addend, first, count) : out;
        TRY(multiply(context, &out, &low, &up, args->addend ? &addend : nullptr));
    }
    return multiply(context, args->out, args->a, args->b, args->low ? args->out : args->addend);
}
