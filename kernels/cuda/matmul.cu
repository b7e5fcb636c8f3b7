// Chooses between cuBLASLt and our own GEMM. The choice never depends on the number of rows.
#include "kernels/cuda/matmul.cuh"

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

CUDA_BODY(matmul) {
    if (args->out->count == 0)
        return nullptr;
    const int64_t *shape = args->out->shape;
    Product product = {matrix_of(args->out),
                       matrix_of(args->a),
                       matrix_of(args->b),
                       matrix_of(args->addend),
                       shape[0],
                       shape[1],
                       shape[2],
                       args->a->shape[2]};
    // A weight's gradient, whose `a` is transposed, has no rows to keep alike.
    bool is_done = false;
    if (!device_of(context)->uses_own_gemm || !product.a.is_by_rows)
        TRY(blas_gemm(context, product, &is_done));
    return is_done ? nullptr : own_gemm(context, product);
}

// Both GEMMs read b itself, so its packed form is all zeros.
CUDA_BODY(pack_matrix) {
    return clear(context, args->packed->data, args->packed->count * dtype_size(args->packed->dtype));
}
