// What cuBLASLt's opaque types hold here.
#pragma once

#include <cublasLt.h>

#include "host.h"

// The first line of a mock for cuBLASLt.
#define ENTER_CUBLAS()                                                                                                 \
    emulator::Call call(__func__);                                                                                     \
    if (emulator::in_host_function || call.must_fail())                                                                \
    return CUBLAS_STATUS_INTERNAL_ERROR

#define INVALID(...) (emulator::complain(__VA_ARGS__), CUBLAS_STATUS_INVALID_VALUE)
#define UNSUPPORTED(...) (emulator::complain(__VA_ARGS__), CUBLAS_STATUS_NOT_SUPPORTED)

struct cublasLtContext {
    char unused;
};

namespace emulator {

enum Operand { A, B, C, D, OPERANDS };

struct Layout {
    cudaDataType type;
    int64_t rows, columns, leading;
};

struct Operation {
    int32_t transpose[2] = {CUBLAS_OP_N, CUBLAS_OP_N};
    uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
    void *bias = nullptr;
    int32_t bias_type = -1;
};

struct Preference {
    uint64_t max_workspace_bytes = 0;
    uint32_t reduction_mask = CUBLASLT_REDUCTION_SCHEME_MASK;
    uint32_t alignment[OPERANDS] = {256, 256, 256, 256};
};

} // namespace emulator
