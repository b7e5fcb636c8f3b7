// Chooses between cuBLASLt and our own GEMM. The choice never depends on the number of rows.
#include "kernels/cuda/matmul.cuh"

#include <initializer_list>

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

static Product product_of(tensor out, tensor a, tensor b, tensor addend) {
    const int64_t *shape = out->shape;
    return {matrix_of(out), matrix_of(a), matrix_of(b), matrix_of(addend), shape[0], shape[1], shape[2], b->shape[1]};
}

// The terms of a weight's gradient from number `first` on.
static Product terms_of(Product p, int64_t first, int64_t count) {
    for (Matrix *matrix : {&p.a, &p.b}) {
        matrix->values.data =
            (char *)matrix->values.data + first * matrix->line_stride * (matrix->values.is_bf16 ? 2 : 4);
        matrix->lines = count;
    }
    p.k = count;
    return p;
}

// A small weight's gradient fills the GPU only with split-K, for which its tokens must be a multiple of SPLIT_STEP.
static bool has_tail(const gpu *device, const Product &p) {
    const bool is_gradient = !p.a.is_by_rows && p.b.is_by_rows && !p.out.values.is_bf16;
    return is_gradient && p.k > 1024 && p.k % SPLIT_STEP != 0 && p.m * p.n < 128 * 128 * device->multiprocessors;
}

static const char *multiply(rille_context *context, const Product &p, bool is_backward) {
    if (has_tail(device_of(context), p)) {
        Product tail = terms_of(p, p.k - p.k % SPLIT_STEP, p.k % SPLIT_STEP);
        tail.addend = p.out;
        TRY(multiply(context, terms_of(p, 0, p.k - tail.k), is_backward));
        return multiply(context, tail, is_backward);
    }
    // Where `a` is transposed, the rows of the result are no tokens.
    const bool is_invariant = !is_backward && p.a.is_by_rows;
    bool is_done = false;
    if (!(is_invariant && device_of(context)->uses_own_gemm))
        TRY(blas_gemm(context, p, is_invariant, &is_done));
    return is_done ? nullptr : own_gemm(context, p);
}

// One launch for all fused layers.
static const char *multiply_lora(rille_context *context, const matmul_args *args) {
    Product p = product_of(args->out, args->low, args->up, args->addend);
    if (!args->layers.second)
        return multiply(context, p, args->is_backward);
    p.layers = args->layers;
    p.a.length = p.k;
    p.a.is_wide = p.a.is_wide && p.k % PACK == 0;
    return own_gemm(context, p);
}

// cuBLASLt takes one pair of operands, so LoRA's term goes through `out`, and is rounded there.
CUDA_BODY(matmul) {
    if (args->out->count == 0)
        return nullptr;
    if (args->low)
        TRY(multiply_lora(context, args));
    Product p = product_of(args->out, args->a, args->b, args->low ? args->out : args->addend);
    p.scale = args->scale != 0 ? float(args->scale) : 1;
    return multiply(context, p, args->is_backward);
}
