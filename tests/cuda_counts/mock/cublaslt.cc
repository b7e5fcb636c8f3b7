// cuBLASLt. A descriptor is the text of what was said of it, so that a question can be known when it comes again.
#include <cublasLt.h>
#include <set>
#include <string.h>
#include <string>

#include "counts.h"

namespace {

std::string &text_of(void *descriptor) {
    return *static_cast<std::string *>(descriptor);
}

template <class Descriptor> cublasStatus_t create(Descriptor *descriptor, std::string text = "") {
    *descriptor = reinterpret_cast<Descriptor>(new std::string(text));
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t append(void *descriptor, const void *value, size_t bytes) {
    text_of(descriptor).append(static_cast<const char *>(value), bytes);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t destroy(void *descriptor) {
    delete &text_of(descriptor);
    return CUBLAS_STATUS_SUCCESS;
}

} // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
    return create(handle);
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
    return destroy(handle);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *operation, cublasComputeType_t, cudaDataType_t) {
    return create(operation);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name,
                                              const void *value, size_t bytes) {
    return append(operation, value, name == CUBLASLT_MATMUL_DESC_BIAS_POINTER ? 0 : bytes);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
    return destroy(operation);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t) {
    const uint32_t sizes[] = {uint32_t(type), uint32_t(rows), uint32_t(columns)};
    return create(layout, {reinterpret_cast<const char *>(sizes), sizeof sizes});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
    return destroy(layout);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *preference) {
    return create(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t, const void *value,
                                                    size_t bytes) {
    return append(preference, value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
    return destroy(preference);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int,
                                              cublasLtMatmulHeuristicResult_t results[], int *count) {
    static std::set<std::string> asked;
    counts.heuristics++;
    counts.repeated_heuristics +=
        !asked.insert(text_of(operation) + text_of(a) + text_of(b) + text_of(d) + text_of(preference)).second;
    results[0] = {};
    *count = 1;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t *, cublasLtMatmulAlgoConfigAttributes_t,
                                                    void *value, size_t bytes, size_t *) {
    memset(value, 0, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void *, const void *,
                              cublasLtMatrixLayout_t, const void *, cublasLtMatrixLayout_t, const void *, const void *,
                              cublasLtMatrixLayout_t, void *, cublasLtMatrixLayout_t, const cublasLtMatmulAlgo_t *,
                              void *, size_t, cudaStream_t) {
    count_launch();
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasLtGetStatusString(cublasStatus_t) {
    return "success";
}
