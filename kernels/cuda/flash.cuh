// The steps that flash attention's kernels share. A block has four warps, and except in decoding each takes M × 16 of
// its rows.
#pragma once

#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/folds.cuh"
#include "kernels/cuda/tiles.cuh"

constexpr int FLASH_THREADS = 4 * WARP;
constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

// Calls `use` with the heads' width as a constant.
template <class Use> const char *with_head_dim(const Attention &p, Use use) {
    switch (p.width) {
    case 64:
        return use(std::integral_constant<int, 64>());
    case 96:
        return use(std::integral_constant<int, 96>());
    case 128:
        return use(std::integral_constant<int, 128>());
    default:
        return use(std::integral_constant<int, 256>());
    }
}

// How many keys go together. A block has 99 KB of shared memory on sm_86 and sm_89, so the widest heads take fewer.
template <int D> constexpr int KEY_STEP = D > 128 ? KEY_TILE / 2 : KEY_TILE;

// Eight threads copy each row of a tile, so a thread has a part in every 16th.
constexpr int ROW_THREADS = 8, ROW_STEP = FLASH_THREADS / ROW_THREADS;

DEVICE int own_row(int round) {
    return round * ROW_STEP + threadIdx.x / ROW_THREADS;
}

// Starts this thread's part of filling a row, with zeros unless it exists. `source` must be an address even so.
template <int ROWS, int D> DEVICE void fetch_row(Tile<ROWS, D> &tile, int row, const bf16 *source, bool exists = true) {
    const int own = threadIdx.x % ROW_THREADS * PACK;
    const bf16 *from = source + own;
    UNROLL
    for (int column = 0; column < D; column += ROW_THREADS * PACK) {
        if (own + column < D)
            copy_async(&tile.at[row][own + column], from + column, exists ? 16 : 0);
    }
}

// `source` gives a row's address.
template <int ROWS, int D, class Source> DEVICE void fetch_rows(Tile<ROWS, D> &tile, Source source) {
    UNROLL
    for (int round = 0; round < ROWS / ROW_STEP; round++)
        fetch_row(tile, own_row(round), source(own_row(round)));
}

// sums += a · bᵀ, for M × 16 rows of a and N × 8 rows of b.
template <int M, int N, int A_ROWS, int B_ROWS, int D>
DEVICE void add_row_products(float (&sums)[M][N][4], const Tile<A_ROWS, D> &a, int first_of_a, const Tile<B_ROWS, D> &b,
                             int first_of_b = 0) {
    UNROLL
    for (int k = 0; k < D; k += 16) {
        uint32_t left[M][4], right[4];
        UNROLL
        for (int m = 0; m < M; m++)
            a.left_of_m_by_k(left[m], first_of_a + 16 * m, k);
        UNROLL
        for (int n = 0; n < N; n += 2) {
            b.right_of_n_by_k(right, first_of_b + 8 * n, k);
            multiply_add(sums, n, left, right);
        }
    }
}

// sums += weights · (BLOCKS × 8 columns of b), with the weights rounded to bf16.
template <int M, int BLOCKS, int N, int D>
DEVICE void add_weighted_rows(float (&sums)[M][BLOCKS][4], const float (&weights)[M][N][4], const Tile<8 * N, D> &b,
                              int first_column = 0) {
    UNROLL
    for (int k = 0; k < N; k += 2) {
        uint32_t left[M][4], right[4];
        each_sum<M, 1>([&](int m, int, int i) {
            left[m][i] = pack_bf16(weights[m][k + i / 2][i % 2 * 2], weights[m][k + i / 2][i % 2 * 2 + 1]);
        });
        UNROLL
        for (int n = 0; n < BLOCKS; n += 2) {
            b.right_of_k_by_n(right, 8 * k, first_column + 8 * n);
            multiply_add(sums, n, left, right);
        }
    }
}

// Where the keys are stored that this thread has a part in copying, of one step.
template <int D> struct KeyRows {
    static constexpr int ROUNDS = KEY_STEP<D> / ROW_STEP;
    int rows[ROUNDS];

    DEVICE void look_up(const Attention &p, const segment &part, int first_key, int keys) {
        UNROLL
        for (int round = 0; round < ROUNDS; round++)
            rows[round] = first_key + own_row(round) < keys ? p.key_row(part, first_key + own_row(round)) : -1;
    }

    // `head` is the head's address in the tensor's first row.
    DEVICE void fetch(const Attention &p, const Heads &tensor, const bf16 *head, Tile<KEY_STEP<D>, D> &tile) const {
        UNROLL
        for (int round = 0; round < ROUNDS; round++) {
            bool exists = p.is_stored(rows[round]);
            fetch_row(tile, own_row(round),
                      head + uint64_t(exists ? unsigned(rows[round]) : 0) * unsigned(tensor.row_stride), exists);
        }
    }
};

// One head of the keys or of the values, and the tile of it that is at hand.
template <int D> struct KeyStream {
    Tile<KEY_STEP<D>, D> tile;

    // In the first row's padding, since registers are short, and the widest tiles take all of shared memory.
    DEVICE const bf16 *&head() {
        return *reinterpret_cast<const bf16 **>(&tile.at[0][D]);
    }
};

// Goes through a query tile's keys, a step at a time, from two tensors in turn: each arrives while the other is
// used. The rows are multiplied by the first, and `use` gets the first position and those products once the second is
// there. A warp that sees none of a step may do neither.
template <int ROWS, int D, class Use>
DEVICE void each_key_tile(const Attention &p, const QueryTile<ROWS> &own, const Tile<ROWS, D> &rows_tile,
                          const Heads &first_tensor, KeyStream<D> &first, const Heads &second_tensor,
                          KeyStream<D> &second, Use use) {
    constexpr int WARP_ROWS = ROWS / 4, STEP = KEY_STEP<D>;
    const int start = own.first_key(p, STEP), keys = own.visible_keys(p, ROWS - 1);
    const int warp_keys = warp() * WARP_ROWS < own.rows ? own.visible_keys(p, (warp() + 1) * WARP_ROWS - 1) : 0;
    KeyRows<D> rows;
    auto fetch = [&](const Heads &tensor, const bf16 *head, Tile<STEP, D> &tile) {
        rows.fetch(p, tensor, head, tile);
        commit_copies();
    };
    if (threadIdx.x == 0) {
        first.head() = first_tensor.at<bf16>(own.batch, 0, own.kv_head);
        second.head() = second_tensor.at<bf16>(own.batch, 0, own.kv_head);
    }
    rows.look_up(p, own.part, start, keys);
    fetch(first_tensor, first_tensor.at<bf16>(own.batch, 0, own.kv_head), first.tile);
    for (int first_key = start; first_key < keys; first_key += STEP) {
        wait_for_copies<0>();
        __syncthreads(); // the first tile is whole, and the second is free
        fetch(second_tensor, second.head(), second.tile);
        rows.look_up(p, own.part, first_key + STEP, keys);
        float products[ROWS / 64][STEP / 8][4] = {};
        const bool has_work = ROWS > 64 || first_key < warp_keys; // in a tall tile, the branch would cost registers
        if (has_work)
            add_row_products(products, rows_tile, warp() * WARP_ROWS, first.tile);
        wait_for_copies<0>();
        __syncthreads(); // and the other way round
        if (first_key + STEP < keys)
            fetch(first_tensor, first.head(), first.tile);
        if (has_work)
            use(first_key, products);
    }
}

// Writes the warp's rows of a result. They go through its own rows of `tile`, to be stored 16 bytes at a time.
template <int M, int ROWS, int D>
DEVICE void write_rows(const Attention &p, const QueryTile<ROWS> &own, const Heads &result, Tile<ROWS, D> &tile,
                       const float (&sums)[M][D / 8][4]) {
    const int first = warp() * M * 16;
    __syncwarp();
    each_sum<M, D / 8>([&](int m, int n, int i) {
        if (i % 2 == 0) {
            bf16 *pair = &tile.at[first + 16 * m + sum_row(i)][8 * n + sum_column(i)];
            *reinterpret_cast<uint32_t *>(pair) = pack_bf16(sums[m][n][i], sums[m][n][i + 1]);
        }
    });
    __syncwarp();
    for (int piece = lane(); piece < M * 16 * D / PACK; piece += WARP) {
        int row = first + piece / (D / PACK), column = piece % (D / PACK) * PACK;
        if (row < own.rows) {
            *reinterpret_cast<uint4 *>(own.template of<bf16>(p, result, row) + column) =
                *reinterpret_cast<const uint4 *>(&tile.at[row][column]);
        }
    }
}
