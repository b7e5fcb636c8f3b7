// Tells whether cuBLASLt's algorithms give a row the same bits, whatever the batch and its place in that.
//
// Rounding to bf16 would hide most differences in the order of a sum. So in every second column the terms cancel, and
// the result is nothing but that sum's rounding errors. The other columns show how the addend is rounded.
#include "kernels/cuda/blas.cuh"
#include "kernels/rounding.h"

namespace {

// Rows repeat after so many. It is a prime, so that each meets every place in a tile.
constexpr int64_t PERIOD = 61;
// Of the largest matrix with a line for each row.
constexpr int64_t MOST_ELEMENTS = 1 << 26;

enum Role { LEFT, RIGHT, ADDEND };

// Of either sign, and from 1/16 to 16, so that sums in f32 must round.
DEVICE float made_up(Role role, int64_t first, int64_t second) {
    const uint32_t counter = 3 * (rounding_noise(uint32_t(first)) << 16 ^ uint32_t(second)) + role;
    const uint32_t fraction = rounding_noise(counter), more = rounding_noise(~counter);
    return __uint_as_float((more & 1) << 31 | (123 + more / 2 % 8) << 23 | fraction << 7);
}

struct Fill {
    Matrix matrix;
    Role role;
    int64_t depth;

    DEVICE float at(int64_t row, int64_t column) const {
        const bool cancels = column % 2 == 0;
        if (role == LEFT)
            return made_up(LEFT, row % PERIOD, min_i64(column, depth - 1 - column));
        if (role == ADDEND)
            return cancels ? 0 : made_up(ADDEND, row % PERIOD, column);
        return cancels && 2 * row >= depth ? -made_up(RIGHT, depth - 1 - row, column) : made_up(RIGHT, row, column);
    }
};

// Lines are whole packs of four.
__global__ void __launch_bounds__(THREADS) fill_operand(const __grid_constant__ Fill p) {
    const int64_t first = grid_thread() * 4, line = first / p.matrix.length, at = first % p.matrix.length;
    for (int i = 0; i < 4 && line < p.matrix.lines; i++)
        p.matrix.values.set(first + i, p.matrix.is_by_rows ? p.at(line, at + i) : p.at(at + i, line));
}

struct Comparison {
    const uint4 *got, *expected;
    int64_t count, period;
    int *differs;
};

__global__ void __launch_bounds__(THREADS) compare_bits(const __grid_constant__ Comparison p) {
    if (grid_thread() >= p.count)
        return;
    const uint4 got = p.got[grid_thread()], expected = p.expected[grid_thread() % p.period];
    if (got.x != expected.x || got.y != expected.y || got.z != expected.z || got.w != expected.w)
        *p.differs = 1;
}

int64_t line_bytes(const Matrix &matrix) {
    return matrix.length * (matrix.values.is_bf16 ? 2 : 4);
}

} // namespace

const char *Probe::open() {
    const Product like = product;
    // Beyond the rows that give each SM a tile, an algorithm has no reason to divide its work in another way.
    const int64_t rows = min_i64(128 * device_of(context)->multiprocessors, MOST_ELEMENTS / max_i64(like.n, like.k));
    product = resized(like, max_i64(rows, PERIOD), like.k);
    product.scale = 1;
    product.addend.lines = has_bias(like) ? 1 : product.addend.lines;
    Matrix results = product.out;
    results.lines = PERIOD;

    Matrix *const matrices[] = {&product.a, &product.b, &product.addend, &product.out, &results};
    auto bytes_of = [](const Matrix *matrix) { return round_up(matrix->lines * line_bytes(*matrix), 256); };
    int64_t bytes = 0;
    for (const Matrix *matrix : matrices)
        bytes += bytes_of(matrix);
    char *memory = static_cast<char *>(context->workspace(context, bytes));
    if (!memory)
        return NO_WORKSPACE;
    for (Matrix *matrix : matrices) {
        matrix->values.data = matrix->values.data ? memory : nullptr;
        memory += bytes_of(matrix);
    }
    expected = results.values.data;
    for (Role role : {LEFT, RIGHT, ADDEND}) {
        const Matrix &matrix = *matrices[role];
        TRY(launch(context, fill_operand, thread_for_each(matrix.lines * matrix.length / 4),
                   Fill{matrix, role, like.k}));
    }
    return nullptr;
}

const char *Probe::expect(const Algorithm &algorithm, bool *is_done) const {
    gpu *device = device_of(context);
    TRY(run_algorithm(device, product, algorithm, is_done));
    return CHECKED(device, cudaMemcpyAsync(expected, product.out.values.data, PERIOD * line_bytes(product.out),
                                           cudaMemcpyDeviceToDevice, device->stream));
}

const char *Probe::confirm(const Algorithm &algorithm, int64_t fewest, int64_t most, bool *agrees) const {
    gpu *device = device_of(context);
    int *differs = &device->reports->bits_differ;
    const int64_t packs = line_bytes(product.out) / sizeof(uint4);
    int64_t tried = 0;
    *differs = 0;
    *agrees = true;
    for (int64_t rows : {fewest, (fewest + most) / 2 + 3, most}) {
        rows = min_i64(rows, product.m);
        if (rows == tried || !*agrees)
            continue;
        tried = rows;
        TRY(clear(context, product.out.values.data, rows * line_bytes(product.out))); // of the last try's results
        TRY(run_algorithm(device, resized(product, rows, product.k), algorithm, agrees));
        const Comparison comparison = {static_cast<uint4 *>(product.out.values.data), static_cast<uint4 *>(expected),
                                       rows * packs, PERIOD * packs, differs};
        TRY(launch(context, compare_bits, thread_for_each(comparison.count), comparison));
    }
    TRY_CUDA(device, cudaStreamSynchronize(device->stream));
    *agrees = *agrees && !*differs;
    return nullptr;
}
