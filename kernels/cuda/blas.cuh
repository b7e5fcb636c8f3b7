// cuBLASLt: blas.cu calls it, algorithms.cu chooses among its algorithms, and probe.cu compares their bits.
#pragma once

#include <cublasLt.h>

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "kernels/cuda/matmul.cuh"

using Algorithm = cublasLtMatmulAlgo_t;

// A forward product has an algorithm for each bucket: up to so many rows, and in the last also beyond.
constexpr std::array<int64_t, 8> BUCKET_ROWS = {16, 32, 64, 128, 256, 1024, 4096, 16384};
using Buckets = std::array<Algorithm, BUCKET_ROWS.size()>;

// All of a product that decides its algorithm.
using Shape = std::array<int64_t, 9>;

struct Blas {
    cublasLtHandle_t handle = nullptr;
    void *workspace = nullptr;
    size_t workspace_bytes = 0;
    std::map<std::pair<Shape, bool>, std::vector<Algorithm>> suggestions; // with and without split-K
    std::map<Shape, std::optional<Buckets>> invariant;                    // none where our own GEMM takes over
};

inline bool has_bias(const Product &p) {
    return p.addend.values.data && p.addend.line_stride == 0;
}

inline bool has_full_addend(const Product &p) {
    return p.addend.values.data && !has_bias(p);
}

inline Shape shape_of(const Product &p) {
    return {p.m,
            p.n,
            p.k,
            p.a.values.is_bf16,
            p.out.values.is_bf16,
            p.a.is_by_rows,
            p.b.is_by_rows,
            has_bias(p),
            has_full_addend(p)};
}

// The product with other sizes, and with no gaps between the lines of its matrices.
Product resized(Product p, int64_t m, int64_t k);

// The heuristic's algorithms for a product with no gaps, the best first. It is asked once for each shape.
const char *suggest(gpu *device, const Product &p, bool may_split, const std::vector<Algorithm> **algorithms);
// Leaves `is_done` false if the algorithm refuses this product.
const char *run_algorithm(gpu *device, const Product &p, const Algorithm &algorithm, bool *is_done);

// Made-up operands in a product's shape, and the bits that its rows must have.
struct Probe {
    rille_context *context;
    Product product; // with the most rows that are tried
    void *expected;

    // Gives `product`, which is the real one until then, its sizes and operands.
    const char *open();
    // Makes this algorithm's bits the expected ones, unless it refuses the product.
    const char *expect(const Algorithm &algorithm, bool *is_done) const;
    // Whether it gives them at both ends of a range of rows, and in between.
    const char *confirm(const Algorithm &algorithm, int64_t fewest, int64_t most, bool *agrees) const;
};
