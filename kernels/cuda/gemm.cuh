// How a block of our own GEMM makes a square of a product P: tensor cores for bf16, and plain arithmetic for f32. It is
// batch-invariant by construction, since no sum is ever split: the size decides only which thread holds an element.
#pragma once

#include "kernels/cuda/matmul.cuh"
#include "kernels/cuda/tiles.cuh"
#include "kernels/fusion.h"

// Where a block's square of the result lies.
struct Square {
    int batch, row, column;

    // Writes the first `count` of these sums, which are neighbours in a row.
    template <class P> DEVICE void finish(const P &p, int down, int across, int count, float (&sums)[PACK]) const {
        const int64_t left = min_i64(count, p.n - column - across);
        if (row + down >= p.m || left <= 0)
            return;
        auto offset = [&](const auto &matrix) { return matrix.start_of(batch, row + down) + column + across; };
        float addends[PACK];
        if (p.addend.values.data)
            p.addend.values.read(addends, offset(p.addend), left);
        UNROLL
        for (int i = 0; i < PACK; i++)
            sums[i] = p.addend.values.data ? sums[i] * p.scale + addends[i] : sums[i] * p.scale;
        p.out.values.write(offset(p.out), left, sums);
    }

    // The columns of `a` before those of the square's layer.
    template <class P> DEVICE int skipped(const P &p) const {
        return int(layer_at(p.layers, column) * p.k);
    }
};

template <class P> int64_t squares(const P &p, int size) {
    return p.batch * ceil_div(p.m, size) * ceil_div(p.n, size);
}

// Blocks that run together share their columns, and so their weights.
template <class P> DEVICE Square own_square(const P &p, int size) {
    unsigned down = unsigned(ceil_div(p.m, size)), across = unsigned(ceil_div(p.n, size));
    return {int(blockIdx.x / down / across), int(blockIdx.x % down * size), int(blockIdx.x / down % across * size)};
}

inline const char *check_sizes(int64_t m, int64_t n, int64_t k) {
    bool fits = max_i64(m, max_i64(n, k)) < 1 << 30;
    return fits ? nullptr : "the GPU's kernel counts rows and columns in 32 bits, and these have more";
}

constexpr int DEPTH = 32, STAGES = 4;

// SIZE rows of a or columns of b, over DEPTH, stored as the operand is.
template <int SIZE, bool IS_ALONG_DEPTH> struct Panel {
    static constexpr int LINES = IS_ALONG_DEPTH ? SIZE : DEPTH, LENGTH = IS_ALONG_DEPTH ? DEPTH : SIZE;
    Tile<LINES, LENGTH> tile;

    // Zeros stand for what lies outside the matrix.
    template <class M> DEVICE void fetch(const M &matrix, int batch, int first, int depth, int skipped = 0) {
        constexpr int STEP = 2 * SIZE / (LENGTH / PACK);
        const int line = threadIdx.x / (LENGTH / PACK), at = threadIdx.x % (LENGTH / PACK) * PACK;
        const int from_line = (IS_ALONG_DEPTH ? first : depth) + line, from = (IS_ALONG_DEPTH ? depth : first) + at;
        const int count = max(0, min(PACK, int(matrix.length) - from));
        const int lines = count > 0 ? int(matrix.lines) - from_line : 0;
        const bf16 *data = static_cast<const bf16 *>(matrix.values.data) + skipped;
        auto source = [&](int down) { return data + matrix.start_of(batch, from_line + down) + from; };
        if (!matrix.is_wide) {
#pragma unroll 1
            for (int i = 0; i < LINES / STEP * PACK; i++) {
                int down = i / PACK * STEP, across = i % PACK;
                bool exists = down < lines && across < count;
                tile.at[line + down][at + across] = exists ? source(down)[across] : bf16{0};
            }
            return;
        }
        UNROLL
        for (int down = 0; down < LINES; down += STEP)
            copy_async(&tile.at[line + down][at], down < lines ? source(down) : data, down < lines ? 2 * count : 0);
    }
};

template <int SIZE, bool A_BY_ROWS, bool B_BY_ROWS> struct Stage {
    Panel<SIZE, A_BY_ROWS> a;
    Panel<SIZE, !B_BY_ROWS> b;

    // Tensor cores round towards zero, which would bias a long sum. So they sum only this stage's terms.
    template <int M, int N> DEVICE void add_product(float (&sums)[M][N][4], int down, int across) const {
        constexpr int K = DEPTH / 16;
        uint32_t left[K][1][4], right[K][N / 2][4];
        UNROLL
        for (int piece = 0; piece < K * N / 2; piece++) {
            int k = piece % K, n = piece / K;
            B_BY_ROWS ? b.tile.right_of_k_by_n(right[k][n], 16 * k, across + 16 * n)
                      : b.tile.right_of_n_by_k(right[k][n], across + 16 * n, 16 * k);
        }
        UNROLL
        for (int m = 0; m < M; m++) {
            UNROLL
            for (int k = 0; k < K; k++) {
                A_BY_ROWS ? a.tile.left_of_m_by_k(left[k][0], down + 16 * m, 16 * k)
                          : a.tile.left_of_k_by_m(left[k][0], 16 * k, down + 16 * m);
            }
            UNROLL
            for (int n = 0; n < N; n += 2) {
                float terms[1][2][4] = {};
                UNROLL
                for (int k = 0; k < K; k++)
                    multiply_add(terms, 0, left[k], right[k][n / 2]);
                each_sum<1, 2>([&](int, int block, int i) { sums[m][n + block][i] += terms[0][block][i]; });
            }
        }
    }
};

// A block has 2 SIZE threads: two rows of warps, each of which takes 32 columns.
template <int SIZE, bool A_BY_ROWS, bool B_BY_ROWS, class P>
DEVICE void multiply_square_bf16(const P &p, const Square square) {
    constexpr int M = SIZE / 32, N = 4;
    auto *stages = shared_memory<Stage<SIZE, A_BY_ROWS, B_BY_ROWS>>();
    const int down = warp() % 2 * 16 * M, across = warp() / 2 * 8 * N, steps = int(ceil_div(p.k, DEPTH));
    auto fetch = [&](int step) {
        if (step < steps) {
            stages[step % STAGES].a.fetch(p.a, square.batch, square.row, step * DEPTH, square.skipped(p));
            stages[step % STAGES].b.fetch(p.b, square.batch, square.column, step * DEPTH);
        }
        commit_copies();
    };
    float sums[M][N][4] = {};
    for (int step = 1 - STAGES; step < steps; step++) {
        if (step >= 0) {
            wait_for_copies<STAGES - 2>();
            __syncthreads(); // this step's panels are whole, and the last step's are free
        }
        fetch(step + STAGES - 1);
        if (step < 0 || square.row + down >= p.m)
            continue;
        stages[step % STAGES].add_product(sums, down, across);
    }
    // Through shared memory, so that a warp writes along a row.
    constexpr int STRIDE = SIZE + 8;
    static_assert(SIZE * STRIDE * sizeof(float) <= STAGES * sizeof *stages);
    float *results = shared_memory<float>();
    __syncthreads();
    each_sum<M, N>([&](int m, int n, int i) {
        results[(down + 16 * m + sum_row(i)) * STRIDE + across + 8 * n + sum_column(i)] = sums[m][n][i];
    });
    __syncthreads();
    constexpr int ROW_THREADS = SIZE / PACK;
    const int column = threadIdx.x % ROW_THREADS * PACK;
    for (int row = threadIdx.x / ROW_THREADS; row < min_i64(SIZE, p.m - square.row); row += 2 * PACK) {
        const Pack<float> pack = load(results + row * STRIDE + column, PACK);
        float values[PACK];
        UNROLL
        for (int i = 0; i < PACK; i++)
            values[i] = pack[i];
        square.finish(p, row, column, PACK, values);
    }
}

constexpr int F32_SIZE = 64, F32_DEPTH = 16, F32_OWN = 4;
using F32Panel = float[F32_DEPTH][F32_SIZE + 4];

template <class M>
DEVICE void fetch_f32(F32Panel &panel, const M &matrix, bool is_along_depth, int64_t batch, int64_t first,
                      int64_t depth, int skipped = 0) {
    for (int piece = threadIdx.x; piece < F32_SIZE * F32_DEPTH; piece += THREADS) {
        int k = is_along_depth ? piece % F32_DEPTH : piece / F32_SIZE;
        int i = is_along_depth ? piece / F32_DEPTH : piece % F32_SIZE;
        int64_t line = is_along_depth ? first + i : depth + k, at = is_along_depth ? depth + k : first + i;
        bool is_inside = line < matrix.lines && at < matrix.length;
        panel[k][i] = is_inside ? matrix.values.get(matrix.start_of(batch, line) + skipped + at) : 0;
    }
}

template <class P> DEVICE void multiply_square_f32(const P &p, const Square square) {
    F32Panel &a = shared_memory<F32Panel>()[0], &b = shared_memory<F32Panel>()[1];
    const int down = threadIdx.x / 16 * F32_OWN, across = threadIdx.x % 16 * F32_OWN;
    const bool has_work = square.row + down < p.m && square.column + across < p.n;
    float sums[F32_OWN][PACK] = {};
    for (int64_t depth = 0; depth < p.k; depth += F32_DEPTH) {
        __syncthreads();
        fetch_f32(a, p.a, p.a.is_by_rows, square.batch, square.row, depth, square.skipped(p));
        fetch_f32(b, p.b, !p.b.is_by_rows, square.batch, square.column, depth);
        __syncthreads();
        if (!has_work)
            continue;
        UNROLL
        for (int k = 0; k < F32_DEPTH; k++) {
            Pack<float, F32_OWN> left = load<F32_OWN>(&a[k][down], F32_OWN),
                                 right = load<F32_OWN>(&b[k][across], F32_OWN);
            UNROLL
            for (int i = 0; i < F32_OWN * F32_OWN; i++)
                sums[i / F32_OWN][i % F32_OWN] =
                    fmaf(left[i / F32_OWN], right[i % F32_OWN], sums[i / F32_OWN][i % F32_OWN]);
        }
    }
    UNROLL
    for (int i = 0; i < F32_OWN; i++)
        square.finish(p, down + i, across, F32_OWN, sums[i]);
}
