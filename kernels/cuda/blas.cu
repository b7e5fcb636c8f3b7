// Products through cuBLASLt. Its matrices are stored by columns, so it computes outᵀ = bᵀ · aᵀ.
#include "kernels/cuda/blas.cuh"

#include <new>

namespace {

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

const char *describe(gpu *device, Layout &layout, const Matrix &matrix) {
    cudaDataType type = matrix.values.is_bf16 ? CUDA_R_16BF : CUDA_R_32F;
    return CHECKED(device,
                   cublasLtMatrixLayoutCreate(&layout.handle, type, matrix.length, matrix.lines, matrix.line_stride));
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
const char *ask_heuristic(gpu *device, const Product &p, bool may_split, std::vector<Algorithm> *algorithms) {
    Descriptors problem;
    TRY(problem.create(device, p));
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
        problem.addend.handle, problem.out.handle, wishes.handle, int(std::size(results)), results, &count);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED)
        return nullptr;
    TRY(check(device, status, "cublasLtMatmulAlgoGetHeuristic"));
    for (int i = 0; i < count; i++) {
        if (results[i].state != CUBLAS_STATUS_SUCCESS)
            continue;
        int32_t parts = 1;
        size_t written = 0;
        TRY_CUDA(device, cublasLtMatmulAlgoConfigGetAttribute(&results[i].algo, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &parts,
                                                              sizeof parts, &written));
        if (may_split || parts == 0 || parts == 1)
            algorithms->push_back(results[i].algo);
    }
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

const char *suggest(gpu *device, const Product &p, bool may_split, const std::vector<Algorithm> **algorithms) {
    // The heuristic is told of a bias, but not whether there is another addend.
    Product question = p;
    question.addend.values.data = has_bias(p) ? p.addend.values.data : nullptr;
    auto [entry, is_new] = device->blas->suggestions.try_emplace({shape_of(question), may_split});
    *algorithms = &entry->second;
    const char *failure = is_new ? ask_heuristic(device, question, may_split, &entry->second) : nullptr;
    if (failure)
        device->blas->suggestions.erase(entry);
    return failure;
}

const char *run_algorithm(gpu *device, const Product &p, const Algorithm &algorithm, bool *is_done) {
    Descriptors problem;
    TRY(problem.create(device, p));
    const float beta = has_full_addend(p);
    const Matrix &addend = has_full_addend(p) ? p.addend : p.out;
    cublasStatus_t status = cublasLtMatmul(
        device->blas->handle, problem.operation.handle, &p.scale, p.b.values.data, problem.first.handle,
        p.a.values.data, problem.second.handle, &beta, addend.values.data, problem.addend.handle, p.out.values.data,
        problem.out.handle, &algorithm, device->blas->workspace, device->blas->workspace_bytes, device->stream);
    // The second is its answer where an algorithm would need more workspace at this size.
    *is_done = status != CUBLAS_STATUS_NOT_SUPPORTED && status != CUBLAS_STATUS_INVALID_VALUE;
    return *is_done ? check(device, status, "cublasLtMatmul") : nullptr;
}
