// A matrix product, as both cuBLASLt and our own kernels take it.
#pragma once

#include "kernels/cuda/packs.cuh"

// A batch of matrices, each stored as `lines` lines of `length` adjacent elements: its rows, or else its columns.
struct Matrix {
    Floats values;
    bool is_by_rows;
    int64_t lines, length, line_stride, batch_stride;
    bool is_wide; // every line starts at a multiple of 16 bytes

    DEVICE int64_t start_of(int64_t batch, int64_t line) const {
        return batch * batch_stride + line * line_stride;
    }
};

// Of a tensor with three dimensions, or NULL.
Matrix matrix_of(tensor t);

// out = addend + scale · a · b. The addend's data may be NULL.
template <class M> struct ProductOf {
    M out, a, b, addend;
    int64_t batch, m, n, k;
    float scale = 1;
    fused_layers layers = {}; // each of which has the next k columns of a; only our own GEMM takes several
};
using Product = ProductOf<Matrix>;

// With a split of K, cuBLASLt 12.8 to 13.2 is reported to drop the last K % 64 terms at some sizes.
// The report is bitequiv/cublas_gemm_bug_reproduce.py in facebookexperimental/triton on GitHub, at 19d2c1d9.
constexpr int64_t SPLIT_STEP = 64;

// Each element is one running sum in order of depth, whatever the sizes and layouts.
const char *own_gemm(rille_context *context, const Product &product);
// Leaves `is_done` false if cuBLASLt has no fitting algorithm.
const char *blas_gemm(rille_context *context, const Product &product, bool is_invariant, bool *is_done);
