// cuBLASLt's choice of an algorithm, and its checks of a matmul.
#include "cublaslt.h"
#include "tests/cuda_emulator/device/gemm.h"

using namespace emulator;

namespace {

constexpr uint32_t ALGORITHM_TAG = 0x616C676F;
constexpr int64_t TILE = 64, MIN_SPLIT_LENGTH = 32, MAX_SPLITS = 4, WIDEST_LOAD = 16, MAX_ALIGNMENT = 256;
const char *const NAMES[] = {"A", "B", "C", "D"};

struct Problem {
    Operation operation;
    Layout layouts[OPERANDS];
    int64_t m, n, k;

    bool has_bias() const {
        return operation.epilogue == CUBLASLT_EPILOGUE_BIAS;
    }

    // What an algorithm is made for, and cannot be used without.
    uint32_t variant() const {
        return (layouts[A].type == CUDA_R_16BF) | (layouts[D].type == CUDA_R_16BF) << 1 | has_bias() << 2 |
               operation.transpose[A] << 3 | operation.transpose[B] << 4;
    }

    int64_t tiles() const {
        return ((m + TILE - 1) / TILE) * ((n + TILE - 1) / TILE);
    }
};

struct Algorithm {
    uint32_t tag, variant;
    int32_t stride, splits;
    uint32_t reduction;
    // In bytes. Every column must start and end at a multiple of the load width.
    uint16_t pointer_alignment[OPERANDS], load_width[OPERANDS], bias_alignment;
    int64_t chosen_for; // so many columns of the result
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

int64_t element_bytes(const Layout &layout) {
    return layout.type == CUDA_R_16BF ? 2 : 4;
}

// The largest power of two that divides both.
uint16_t common_alignment(uint64_t value, uint64_t limit) {
    return static_cast<uint16_t>((value | limit) & -(value | limit));
}

uint16_t column_alignment(const Layout &layout) {
    return common_alignment((layout.rows | layout.leading) * element_bytes(layout), WIDEST_LOAD);
}

size_t span_bytes(const Layout &layout) {
    return ((layout.columns - 1) * layout.leading + layout.rows) * element_bytes(layout);
}

cublasStatus_t check_layout(const Layout &layout, int operand) {
    if (layout.type != CUDA_R_16BF && layout.type != CUDA_R_32F)
        return UNSUPPORTED("type %d of %s is not emulated", layout.type, NAMES[operand]);
    // The documentation does not say what an empty matrix does.
    if (min(layout.rows, layout.columns) < 1 || max(layout.rows, layout.columns) > INT32_MAX)
        return INVALID("%s has %ld rows and %ld columns", NAMES[operand], layout.rows, layout.columns);
    bool is_broadcast = operand == C && layout.leading == 0;
    if (layout.leading < layout.rows && !is_broadcast)
        return INVALID("the leading dimension of %s is %ld, below its %ld rows", NAMES[operand], layout.leading,
                       layout.rows);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t read_problem(Problem &problem, cublasLtHandle_t handle, cublasLtMatmulDesc_t descriptor,
                            const cublasLtMatrixLayout_t (&layouts)[OPERANDS]) {
    if (!handle)
        return complain("the handle is null"), CUBLAS_STATUS_NOT_INITIALIZED;
    __asan_loadN(handle, sizeof *handle);
    if (!descriptor || !layouts[A] || !layouts[B] || !layouts[D])
        return INVALID("a descriptor is null");
    const Operation &operation = problem.operation = *reinterpret_cast<Operation *>(descriptor);
    for (int i = 0; i < OPERANDS; i++) {
        problem.layouts[i] = *reinterpret_cast<Layout *>(layouts[i] ? layouts[i] : layouts[D]);
        TRY(check_layout(problem.layouts[i], i));
    }
    for (int32_t transpose : operation.transpose)
        if (transpose != CUBLAS_OP_N && transpose != CUBLAS_OP_T)
            return INVALID("transposition %d is neither CUBLAS_OP_N nor CUBLAS_OP_T", transpose);
    if (operation.epilogue != CUBLASLT_EPILOGUE_DEFAULT && !problem.has_bias())
        return UNSUPPORTED("epilogue %u is not emulated", operation.epilogue);

    const auto &[a, b, c, d] = problem.layouts;
    if (a.type != b.type || c.type != d.type || (a.type == CUDA_R_32F && d.type != CUDA_R_32F))
        return UNSUPPORTED("no such combination of types: A %d, B %d, C %d, D %d", a.type, b.type, c.type, d.type);
    if (problem.has_bias() && operation.bias_type != -1 && operation.bias_type != d.type)
        return UNSUPPORTED("the bias must have the type of D");

    int64_t m = problem.m = operation.transpose[A] ? a.columns : a.rows;
    int64_t k = problem.k = operation.transpose[A] ? a.rows : a.columns;
    int64_t n = problem.n = operation.transpose[B] ? b.rows : b.columns;
    int64_t b_rows = operation.transpose[B] ? b.columns : b.rows;
    if (b_rows != k || c.rows != m || c.columns != n || d.rows != m || d.columns != n)
        return INVALID("shapes do not agree: op(A) is %ld x %ld, op(B) %ld x %ld, C %ld x %ld and D %ld x %ld", m, k,
                       b_rows, n, c.rows, c.columns, d.rows, d.columns);
    return CUBLAS_STATUS_SUCCESS;
}

size_t workspace_needed(const Problem &problem, const Algorithm &algorithm) {
    int64_t elements = algorithm.splits * problem.m * problem.n;
    switch (algorithm.reduction) {
    case CUBLASLT_REDUCTION_SCHEME_INPLACE:
        return problem.tiles() * sizeof(int);
    case CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE:
        return elements * element_bytes(problem.layouts[D]);
    case CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE:
        return elements * sizeof(float);
    default:
        return 0;
    }
}

// RILLE_EMULATOR_BLAS picks among what a real library might do: "alike", all algorithms without a split have the same
// bits; "varies", one algorithm sums in another order from 200 columns on; "refuses", none takes 77 columns.
bool is_in_mode(const char *mode) {
    const char *chosen = getenv("RILLE_EMULATOR_BLAS");
    return chosen && strcmp(chosen, mode) == 0;
}

int64_t last_chosen_for;

// Fills `choices`, best first, and returns their number. Each assumes all that the preference and the layouts let it.
int choose(Algorithm (&choices)[4], const Problem &problem, const Preference &preference) {
    Algorithm whole = {ALGORITHM_TAG, problem.variant(), 1, 1, CUBLASLT_REDUCTION_SCHEME_NONE, {}, {}, 0, problem.n};
    bool has_narrow_loads = false;
    for (int i = 0; i < OPERANDS; i++) {
        if (preference.alignment[i] < element_bytes(problem.layouts[i]))
            return 0;
        whole.pointer_alignment[i] = common_alignment(preference.alignment[i], MAX_ALIGNMENT);
        whole.load_width[i] = common_alignment(column_alignment(problem.layouts[i]), whole.pointer_alignment[i]);
        has_narrow_loads |= whole.load_width[i] < WIDEST_LOAD;
    }
    whole.bias_alignment = common_alignment(reinterpret_cast<uintptr_t>(problem.operation.bias), WIDEST_LOAD);
    // Other sizes and alignments mean other kernels, which sum in other orders.
    if (!is_in_mode("alike"))
        whole.stride += (problem.n > 1) + (problem.n > 4) + (problem.n > 16) + (problem.n > TILE) + (problem.m > TILE) +
                        6 * has_narrow_loads;

    int count = 0;
    Algorithm split = whole;
    split.splits = static_cast<int32_t>(min(problem.k / MIN_SPLIT_LENGTH, MAX_SPLITS));
    // Splitting pays when tiles alone would leave multiprocessors idle. The least accurate schemes come first.
    if (split.splits > 1 && problem.tiles() < MULTIPROCESSORS)
        for (uint32_t reduction : {CUBLASLT_REDUCTION_SCHEME_INPLACE, CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE,
                                   CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}) {
            split.reduction = reduction;
            if (preference.reduction_mask & reduction &&
                workspace_needed(problem, split) <= preference.max_workspace_bytes)
                choices[count++] = split;
        }
    choices[count++] = whole;
    return count;
}

cublasStatus_t read_algorithm(Algorithm &algorithm, const cublasLtMatmulAlgo_t *opaque) {
    if (opaque)
        memcpy(&algorithm, opaque, sizeof algorithm);
    if (!opaque || algorithm.tag != ALGORITHM_TAG)
        return INVALID("the algorithm did not come from the heuristic");
    return CUBLAS_STATUS_SUCCESS;
}

struct Range {
    const char *name;
    void *start;
    size_t bytes, alignment;
    bool is_written, has_gaps;
};

cublasStatus_t check_range(const Range &range) {
    if (!in_arena(range.start) || !is_allocated(range.start, range.bytes))
        return INVALID("%s, %zu bytes at %p, is not within one allocation of device memory", range.name, range.bytes,
                       range.start);
    if (!is_aligned(range.start, range.alignment))
        return UNSUPPORTED("%s at %p is not aligned to %zu bytes", range.name, range.start, range.alignment);
    return CUBLAS_STATUS_SUCCESS;
}

// Matrices with gaps between their columns may interleave.
bool conflict(const Range &a, const Range &b) {
    const char *a_start = static_cast<char *>(a.start), *b_start = static_cast<char *>(b.start);
    bool overlap =
        a.has_gaps || b.has_gaps ? a_start == b_start : a_start < b_start + b.bytes && b_start < a_start + a.bytes;
    return (a.is_written || b.is_written) && overlap;
}

// The memory that a matmul touches.
struct Footprint {
    Range ranges[OPERANDS + 2];
    int count = 0;

    cublasStatus_t add(const Range &range) {
        TRY(check_range(range));
        for (int i = 0; i < count; i++)
            if (conflict(ranges[i], range))
                return INVALID("%s overlaps %s", range.name, ranges[i].name);
        ranges[count++] = range;
        return CUBLAS_STATUS_SUCCESS;
    }

    // A graph may be launched after its memory is freed.
    void check_alive() const {
        for (int i = 0; i < count; i++)
            (ranges[i].is_written ? __asan_storeN : __asan_loadN)(ranges[i].start, ranges[i].bytes);
    }
};

cublasStatus_t add_operands(Footprint &footprint, const Problem &problem, const Algorithm &algorithm,
                            void *const (&data)[OPERANDS]) {
    if (data[C] == data[D] && problem.layouts[C].leading != problem.layouts[D].leading)
        return INVALID("C and D are one matrix, but their layouts differ");
    for (int i = 0; i < OPERANDS; i++) {
        const Layout &layout = problem.layouts[i];
        if (column_alignment(layout) < algorithm.load_width[i])
            return UNSUPPORTED("the algorithm needs the columns of %s aligned to %d bytes", NAMES[i],
                               algorithm.load_width[i]);
        Range range = {NAMES[i],
                       data[i],
                       span_bytes(layout),
                       algorithm.pointer_alignment[i],
                       i == D,
                       layout.leading > layout.rows};
        TRY(i == C && data[C] == data[D] ? check_range(range) : footprint.add(range));
    }
    if (!problem.has_bias())
        return CUBLAS_STATUS_SUCCESS;
    size_t bias_bytes = problem.m * element_bytes(problem.layouts[D]);
    return footprint.add({"the bias", problem.operation.bias, bias_bytes, algorithm.bias_alignment, false, false});
}

Gemm gemm_of(const Problem &problem, const Algorithm &algorithm, void *const (&data)[OPERANDS], float alpha,
             float beta) {
    auto matrix = [&](Operand i) {
        const Layout &layout = problem.layouts[i];
        bool transposed = i <= B && problem.operation.transpose[i];
        return Matrix{data[i], layout.type == CUDA_R_16BF, transposed ? layout.leading : 1,
                      transposed ? 1 : layout.leading};
    };
    Matrix bias = {problem.has_bias() ? problem.operation.bias : nullptr, matrix(D).is_bf16, 1, 0};
    Rounding rounding = algorithm.reduction == CUBLASLT_REDUCTION_SCHEME_INPLACE       ? Rounding::EACH_TOTAL
                        : algorithm.reduction == CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE ? Rounding::EACH_PART
                                                                                       : Rounding::AT_END;
    return {problem.m, problem.n,        problem.k,        alpha,   beta, matrix(A), matrix(B), matrix(C), matrix(D),
            bias,      algorithm.stride, algorithm.splits, rounding};
}

} // namespace

// The columns for which the last matmul's algorithm was chosen.
extern "C" __attribute__((visibility("default"))) long emulator_algorithm_columns() {
    return last_chosen_for;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int *count) {
    ENTER_CUBLAS();
    if (!preference || wanted < 1)
        return INVALID("expected a preference, and room for a result");
    Problem problem;
    TRY(read_problem(problem, handle, operation, {a, b, c, d}));
    Algorithm choices[4];
    *count = min(wanted, choose(choices, problem, *reinterpret_cast<Preference *>(preference)));
    if (*count == 0)
        return UNSUPPORTED("no algorithm takes a matrix that is aligned to less than an element");
    for (int i = 0; i < *count; i++) {
        results[i] = {};
        memcpy(&results[i].algo, &choices[i], sizeof choices[i]);
        results[i].workspaceSize = workspace_needed(problem, choices[i]);
        results[i].wavesCount = static_cast<float>(problem.tiles() * choices[i].splits) / MULTIPROCESSORS;
    }
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t *opaque,
                                                    cublasLtMatmulAlgoConfigAttributes_t attribute, void *value,
                                                    size_t bytes, size_t *written) {
    ENTER_CUBLAS();
    Algorithm algorithm;
    TRY(read_algorithm(algorithm, opaque));
    if (attribute != CUBLASLT_ALGO_CONFIG_SPLITK_NUM && attribute != CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME)
        return UNSUPPORTED("attribute %d is not emulated", attribute);
    uint32_t result = attribute == CUBLASLT_ALGO_CONFIG_SPLITK_NUM ? algorithm.splits : algorithm.reduction;
    if (bytes == 0 ? !written : !value || bytes != sizeof result)
        return INVALID("the attribute takes %zu bytes, not %zu", sizeof result, value ? bytes : 0);
    if (bytes > 0)
        memcpy(value, &result, sizeof result);
    if (written)
        *written = sizeof result;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void *alpha, const void *a,
                              cublasLtMatrixLayout_t a_layout, const void *b, cublasLtMatrixLayout_t b_layout,
                              const void *beta, const void *c, cublasLtMatrixLayout_t c_layout, void *d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t *opaque, void *workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
    ENTER_CUBLAS();
    Problem problem;
    TRY(read_problem(problem, handle, operation, {a_layout, b_layout, c_layout, d_layout}));
    if (!alpha || !beta || in_arena(alpha) || in_arena(beta))
        return INVALID("alpha and beta must be in host memory");

    Algorithm choices[4], &algorithm = choices[0];
    if (opaque) {
        TRY(read_algorithm(algorithm, opaque));
    } else {
        Preference defaults;
        defaults.max_workspace_bytes = workspace_bytes;
        choose(choices, problem, defaults);
    }
    if (algorithm.variant != problem.variant())
        return UNSUPPORTED("the algorithm was chosen for other types, transpositions or another epilogue");
    if (is_in_mode("refuses") && problem.n == 77)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    algorithm.stride += is_in_mode("varies") && problem.n >= 200;
    last_chosen_for = algorithm.chosen_for;

    Footprint footprint;
    void *const data[] = {const_cast<void *>(a), const_cast<void *>(b), const_cast<void *>(c), d};
    TRY(add_operands(footprint, problem, algorithm, data));
    size_t used_bytes = workspace_needed(problem, algorithm);
    if (workspace_bytes < used_bytes)
        return INVALID("the algorithm needs %zu bytes of workspace, not %zu", used_bytes, workspace_bytes);
    if (workspace_bytes > 0) {
        if (!is_aligned(workspace, MAX_ALIGNMENT))
            return INVALID("the workspace at %p is not aligned to 256 bytes", workspace);
        TRY(footprint.add({"the workspace", workspace, workspace_bytes, 1, true, false}));
        // Megabytes are too many to check at every launch.
        footprint.ranges[footprint.count - 1].bytes = used_bytes > 0 ? used_bytes : 1;
    }

    Gemm gemm =
        gemm_of(problem, algorithm, data, *static_cast<const float *>(alpha), *static_cast<const float *>(beta));
    cudaError_t status = submit(stream, [=] {
        footprint.check_alive();
        if (used_bytes > 0)
            memset(workspace, POISON, used_bytes);
        run_gemm(gemm);
    });
    return status ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}
