// Products through cuBLASLt. Its matrices are stored by columns, so it computes outᵀ = bᵀ · aᵀ.
//
// Its heuristic picks by size, and each algorithm sums in its own order. So where `a` is stored by rows, as in every
// forward product, the algorithm is picked once for a nominal number of rows, with no split of K, and then kept.
#include <cublasLt.h>

#include <array>
#include <map>
#include <new>
#include <optional>

#include "kernels/cuda/matmul.cuh"

using Algorithm = std::optional<cublasLtMatmulAlgo_t>;

struct Blas {
    cublasLtHandle_t handle = nullptr;
    void *workspace = nullptr;
    size_t workspace_bytes = 0;
    std::map<std::array<int64_t, 6>, Algorithm> pinned;
};

namespace {

// Between a decode step and a micro-batch.
constexpr int64_t NOMINAL_ROWS = 512;

const char *check(gpu *device, cublasStatus_t status, const char *call) {
    if (status == CUBLAS_STATUS_SUCCESS)
        return nullptr;
    return fail(device, "%.*s failed: %s", int(strcspn(call, "(")), call, cublasLtGetStatusString(status));
}

// Descriptors live on the host, and destroying one cannot fail.
template <class Handle, cublasStatus_t (*DESTROY)(Handle)> struct Owned {
    Handle handle = nullptr;
    Owned() = default;
    Owned(const Owned &) = delete;
    ~Owned() {
        if (handle)
            DESTROY(handle);
    }
};
using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

bool has_bias(const Product &p) {
    return p.addend.values.data && p.addend.line_stride == 0;
}

bool has_full_addend(const Product &p) {
    return p.addend.values.data && !has_bias(p);
}

// The fast kernels need 16 bytes in every respect. The rest is left to our own.
bool is_aligned(const Matrix &matrix) {
    return matrix.is_wide && matrix.length % (matrix.values.is_bf16 ? 8 : 4) == 0;
}

bool is_plain(const Matrix &matrix) {
    return is_aligned(matrix) && (matrix.lines == 1 || matrix.line_stride >= matrix.length);
}

bool suits_blas(const Product &p) {
    bool out_is_bf16 = p.out.values.is_bf16, in_is_bf16 = p.a.values.is_bf16;
    if (p.batch > 1 || p.k == 0 || (out_is_bf16 && !in_is_bf16) || !is_plain(p.a) || !is_plain(p.b) || !is_plain(p.out))
        return false;
    if (p.addend.values.data && p.addend.values.is_bf16 != out_is_bf16)
        return false;
    return has_bias(p) ? is_aligned(p.addend) && out_is_bf16 == in_is_bf16 : is_plain(p.addend);
}

const char *describe(gpu *device, Layout &layout, const Matrix &matrix) {
    cudaDataType type = matrix.values.is_bf16 ? CUDA_R_16BF : CUDA_R_32F;
    int64_t leading = matrix.lines == 1 ? matrix.length : matrix.line_stride;
    return CHECKED(device, cublasLtMatrixLayoutCreate(&layout.handle, type, matrix.length, matrix.lines, leading));
}

struct Descriptors {
    Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation;
    Layout first, second, addend, out;

    template <class T> const char *set(gpu *device, cublasLtMatmulDescAttributes_t name, T value) {
        return CHECKED(device, cublasLtMatmulDescSetAttribute(operation.handle, name, &value, sizeof value));
    }

    const char *create(gpu *device, const Product &p) {
        TRY_CUDA(device, cublasLtMatmulDescCreate(&operation.handle, CUBLAS_COMPUTE_32F, CUDA_R_32F));
        TRY(set<int32_t>(device, CUBLASLT_MATMUL_DESC_TRANSA, p.b.is_by_rows ? CUBLAS_OP_N : CUBLAS_OP_T));
        TRY(set<int32_t>(device, CUBLASLT_MATMUL_DESC_TRANSB, p.a.is_by_rows ? CUBLAS_OP_N : CUBLAS_OP_T));
        if (has_bias(p)) {
            TRY(set<uint32_t>(device, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS));
            TRY(set<const void *>(device, CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.addend.values.data));
        }
        TRY(describe(device, first, p.b));
        TRY(describe(device, second, p.a));
        TRY(describe(device, addend, has_full_addend(p) ? p.addend : p.out));
        return describe(device, out, p.out);
    }
};

// A split of K that is allowed adds its parts in f32 and in a fixed order, so it repeats too.
const char *ask_heuristic(gpu *device, const Descriptors &problem, bool may_split, Algorithm *algorithm) {
    Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> wishes;
    TRY_CUDA(device, cublasLtMatmulPreferenceCreate(&wishes.handle));
    auto wish = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
        return CHECKED(device, cublasLtMatmulPreferenceSetAttribute(wishes.handle, name, &value, sizeof value));
    };
    // Next to no workspace rules a split out as well, and leaves room for a kept algorithm to need more at other sizes.
    TRY(wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t(may_split ? device->blas->workspace_bytes : 1024)));
    TRY(wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
             uint32_t(may_split ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE : CUBLASLT_REDUCTION_SCHEME_NONE)));
    for (auto name : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                      CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
        TRY(wish(name, uint32_t(16)));

    cublasLtMatmulHeuristicResult_t results[8];
    int count = 0;
    cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        device->blas->handle, problem.operation.handle, problem.first.handle, problem.second.handle,
        problem.addend.handle, problem.out.handle, wishes.handle, may_split ? 1 : 8, results, &count);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED)
        return nullptr;
    TRY(check(device, status, "cublasLtMatmulAlgoGetHeuristic"));
    for (int i = 0; i < count && !*algorithm; i++) {
        if (results[i].state != CUBLAS_STATUS_SUCCESS)
            continue;
        int32_t parts = 1;
        size_t written = 0;
        TRY_CUDA(device, cublasLtMatmulAlgoConfigGetAttribute(&results[i].algo, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &parts,
                                                              sizeof parts, &written));
        if (may_split || parts == 0 || parts == 1)
            *algorithm = results[i].algo;
    }
    return nullptr;
}

// The nominal product is dense, so that the choice does not depend on which product came first.
const char *pinned_algorithm(gpu *device, Product p, Algorithm *algorithm) {
    std::array<int64_t, 6> key = {p.n, p.k, p.a.values.is_bf16, p.out.values.is_bf16, p.b.is_by_rows, has_bias(p)};
    if (auto known = device->blas->pinned.find(key); known != device->blas->pinned.end()) {
        *algorithm = known->second;
        return nullptr;
    }
    p.a.lines = p.out.lines = NOMINAL_ROWS;
    for (Matrix *matrix : {&p.a, &p.b, &p.out})
        matrix->line_stride = matrix->length;
    if (!has_bias(p))
        p.addend.values.data = nullptr;
    Descriptors nominal;
    TRY(nominal.create(device, p));
    TRY(ask_heuristic(device, nominal, false, algorithm));
    device->blas->pinned[key] = *algorithm;
    return nullptr;
}

} // namespace

const char *open_blas(gpu *device) {
    Blas *blas = device->blas = new (std::nothrow) Blas;
    if (!blas)
        return "out of memory";
    TRY_CUDA(device, cublasLtCreate(&blas->handle));
    blas->workspace_bytes = device->capability >= 90 ? 32 << 20 : 4 << 20; // what NVIDIA recommends
    return CHECKED(device, cudaMalloc(&blas->workspace, blas->workspace_bytes));
}

void close_blas(gpu *device) {
    if (device->blas && device->blas->handle) {
        cudaFree(device->blas->workspace);
        cublasLtDestroy(device->blas->handle);
    }
    delete device->blas;
}

const char *blas_gemm(rille_context *context, const Product &p, bool *is_done) {
    gpu *device = device_of(context);
    if (!suits_blas(p))
        return nullptr;
    Descriptors problem;
    Algorithm algorithm;
    TRY(problem.create(device, p));
    // With a split, cuBLASLt 12.8 to 13.2 is reported to drop the last K % 64 terms at some sizes.
    // The report is bitequiv/cublas_gemm_bug_reproduce.py in facebookexperimental/triton on GitHub, at 19d2c1d9.
    bool may_split = p.k % 64 == 0;
    TRY(p.a.is_by_rows ? pinned_algorithm(device, p, &algorithm)
                       : ask_heuristic(device, problem, may_split, &algorithm));
    if (!algorithm) {
        device->declined_products++;
        return nullptr;
    }
    const float alpha = 1, beta = has_full_addend(p);
    const Matrix &addend = has_full_addend(p) ? p.addend : p.out;
    cublasStatus_t status = cublasLtMatmul(
        device->blas->handle, problem.operation.handle, &alpha, p.b.values.data, problem.first.handle, p.a.values.data,
        problem.second.handle, &beta, addend.values.data, problem.addend.handle, p.out.values.data, problem.out.handle,
        &*algorithm, device->blas->workspace, device->blas->workspace_bytes, device->stream);
    // A kept algorithm may refuse this number of rows. The result is then right, but its bits may differ.
    *is_done = status != CUBLAS_STATUS_NOT_SUPPORTED;
    device->declined_products += !*is_done;
    return *is_done ? check(device, status, "cublasLtMatmul") : nullptr;
}
