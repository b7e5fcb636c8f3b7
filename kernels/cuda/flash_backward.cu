// Flash attention's backward, as one kernel for the queries and one for the keys and values. Both make the weights
// again, which costs two more products than one kernel would; in return every sum has a fixed order.
// The scores' gradients are rounded to bf16 for the products. Unlike the CPU's kernel, these do not add back what the
// largest lose, so their gradients may just miss the tolerance of tests/ranks/context_reference_spec.lua.
#include "kernels/cuda/flash.cuh"

namespace {

template <int D> struct QueryShared {
    Tile<64, D> q, dout;
    KeyStream<D> k, v;
};

template <int D>
__global__ void __launch_bounds__(FLASH_THREADS) flash_query_gradients(const __grid_constant__ AttentionBackward p) {
    constexpr int N = KEY_STEP<D> / 8;
    const Attention &in = p.in;
    const QueryTile<64> own(in, blockIdx.x);
    if (own.rows == 0)
        return;
    QueryShared<D> &shared = *shared_memory<QueryShared<D>>();
    fetch_rows(shared.q, [&](int row) { return own.of<bf16>(in, in.q, row); });
    fetch_rows(shared.dout, [&](int row) { return own.of<bf16>(in, p.dout, row); });

    float dq[1][D / 8][4] = {}, lse[2], expected[2];
    int last[2];
    UNROLL
    for (int h = 0; h < 2; h++) {
        int row = warp() * 16 + sum_row(2 * h);
        lse[h] = in.lse[own.statistic(in, row)] * LOG2_E;
        expected[h] = p.expected[own.statistic(in, row)];
        last[h] = own.visible_keys(in, row) - 1 - sum_column(0);
    }
    auto add_keys = [&](int first_key, float(&grads)[1][N][4]) {
        float scores[1][N][4] = {};
        add_row_products(scores, shared.q, warp() * 16, shared.k.tile);
        each_sum<1, N>([&](int, int n, int i) {
            float weight = fast_exp2(fmaf(scores[0][n][i], in.scale * LOG2_E, -lse[i / 2]));
            bool is_visible = in.is_in_window(last[i / 2] - first_key - (8 * n + i % 2));
            grads[0][n][i] = is_visible ? weight * (grads[0][n][i] - expected[i / 2]) : 0;
        });
        add_weighted_rows(dq, grads, shared.k.tile);
    };
    each_key_tile(in, own, shared.dout, in.v, shared.v, in.k, shared.k, add_keys);
    each_sum<1, D / 8>([&](int, int n, int i) { dq[0][n][i] *= in.scale; });
    write_rows(in, own, p.dq, shared.q, dq);
}

constexpr int NO_POSITION = INT32_MAX;

template <int D> struct KeyShared {
    // Wide heads leave fewer registers for scores, and less shared memory.
    static constexpr int KEYS = KEY_STEP<D>, QUERIES = D == 64 ? 64 : D <= 128 ? 32 : 16;
    Tile<KEYS, D> k, v;
    struct {
        Tile<QUERIES, D> q, dout;
        float lse[QUERIES], expected[QUERIES];
    } stages[2];
    int position[KEYS], previous[KEYS]; // of each stored key in the segment's list
};

// One head's gradients for a step of stored keys, with the keys as the rows of every product. A warp has 16 of them.
// The sums of the widest heads exceed its registers, so there two warps have the same keys, and half the columns each.
template <int D> struct KeyTile {
    static constexpr int KEYS = KeyShared<D>::KEYS, QUERIES = KeyShared<D>::QUERIES, N = QUERIES / 8;
    static constexpr int SPLIT = KEY_TILE / KEYS, BLOCKS = D / SPLIT / 8;
    const AttentionBackward &p;
    KeyShared<D> &shared;
    int batch, head, first_row;
    float dk[1][BLOCKS][4], dv[1][BLOCKS][4];

    static DEVICE int warp_row() {
        return warp() / SPLIT * 16;
    }
    static DEVICE int warp_column() {
        return warp() % SPLIT * 8 * BLOCKS;
    }

    // Finds each key's next position in the segment, and tells whether any has a further one.
    DEVICE bool find_positions(const segment &part, KeyRange range, bool is_first_round) {
        __syncthreads();
        if (threadIdx.x < KEYS) {
            shared.previous[threadIdx.x] = is_first_round ? -1 : shared.position[threadIdx.x];
            shared.position[threadIdx.x] = NO_POSITION;
        }
        __syncthreads();
        bool has_more = false;
        for (int key = int(range.first + threadIdx.x); key <= range.last; key += FLASH_THREADS) {
            unsigned place = unsigned(p.in.key_row(part, key)) - unsigned(first_row);
            if (place < KEYS && key > shared.previous[place])
                has_more |= atomicMin(&shared.position[place], key) != NO_POSITION;
        }
        return __syncthreads_or(has_more);
    }

    // Starts to fill a stage. Returns this thread's statistic for it, to be stored once the wait for it costs nothing.
    DEVICE float fetch_queries(const segment &part, int first, int stage) {
        auto query = [&](int row) { return part.first_query + min(first + row, part.queries - 1); };
        fetch_rows(shared.stages[stage].q, [&](int row) { return p.in.q.template at<bf16>(batch, query(row), head); });
        fetch_rows(shared.stages[stage].dout,
                   [&](int row) { return p.dout.template at<bf16>(batch, query(row), head); });
        commit_copies();
        const float *statistics = threadIdx.x < QUERIES ? p.in.lse : p.expected;
        return statistics[p.in.statistic(batch, query(threadIdx.x % QUERIES), head)];
    }

    DEVICE void add_queries(const segment &part, int first, int stage) {
        const auto &queries = shared.stages[stage];
        float weights[1][N][4] = {}, grads[1][N][4] = {};
        add_row_products(weights, shared.k, warp_row(), queries.q);
        add_row_products(grads, shared.v, warp_row(), queries.dout);
        int earliest[2]; // the first of these queries that sees each of the lane's two keys
        UNROLL
        for (int h = 0; h < 2; h++) {
            int position = shared.position[warp_row() + sum_row(2 * h)];
            earliest[h] = position == NO_POSITION ? QUERIES : p.in.first_query_of(part, position) - first;
        }
        each_sum<1, N>([&](int, int n, int i) {
            int column = 8 * n + sum_column(i);
            bool is_visible = p.in.is_in_window(column - earliest[i / 2]) && column < part.queries - first;
            float weight = fast_exp2(fmaf(weights[0][n][i], p.in.scale * LOG2_E, -queries.lse[column]));
            weights[0][n][i] = is_visible ? weight : 0;
            grads[0][n][i] = is_visible ? weight * (grads[0][n][i] - queries.expected[column]) : 0;
        });
        add_weighted_rows(dv, weights, queries.dout, warp_column());
        add_weighted_rows(dk, grads, queries.q, warp_column());
    }

    DEVICE void add_segment(const segment &part, KeyRange range) {
        int first = max(0, p.in.first_query_of(part, int(range.first)));
        float statistic = fetch_queries(part, first, 0);
        for (int stage = 0; first < part.queries; first += QUERIES, stage ^= 1) {
            if (threadIdx.x < QUERIES)
                shared.stages[stage].lse[threadIdx.x] = statistic * LOG2_E;
            else if (threadIdx.x < 2 * QUERIES)
                shared.stages[stage].expected[threadIdx.x - QUERIES] = statistic;
            wait_for_copies<0>();
            __syncthreads(); // this stage is whole, and the other is free
            if (first + QUERIES < part.queries)
                statistic = fetch_queries(part, first + QUERIES, stage ^ 1);
            add_queries(part, first, stage);
        }
    }

    DEVICE void write(const Heads &result, const float (&sums)[1][BLOCKS][4], float factor) const {
        each_sum<1, BLOCKS>([&](int, int n, int i) {
            int row = first_row + warp_row() + sum_row(i);
            if (i % 2 == 0 && p.in.is_stored(row)) {
                float *pair = result.at<float>(batch, row, head) + warp_column() + 8 * n + sum_column(i);
                *reinterpret_cast<float2 *>(pair) = float2{sums[0][n][i] * factor, sums[0][n][i + 1] * factor};
            }
        });
    }
};

template <int D>
__global__ void __launch_bounds__(FLASH_THREADS) flash_key_gradients(const __grid_constant__ AttentionBackward p) {
    const Attention &in = p.in;
    const int head = blockIdx.x % in.heads, batch = blockIdx.x / in.heads % in.batches;
    const int first_row = blockIdx.x / in.heads / in.batches * KEY_STEP<D>, tile = first_row / KEY_TILE;
    KeyTile<D> own = {p, *shared_memory<KeyShared<D>>(), batch, head, first_row, {}, {}};
    auto stored = [&](const Heads &tensor, int row) {
        return tensor.at<bf16>(batch, min(own.first_row + row, in.stored_keys - 1), head / in.group);
    };
    fetch_rows(own.shared.k, [&](int row) { return stored(in.k, row); });
    fetch_rows(own.shared.v, [&](int row) { return stored(in.v, row); });
    commit_copies();
    for (int64_t index = 0; index < in.segments.count; index++) {
        const KeyRange range = p.ranges[tile * in.segments.count + index];
        for (bool has_more = range.last >= 0, is_first_round = true; has_more; is_first_round = false) {
            const segment part = in.until_passed(in.segments.parts[index], range.last);
            has_more = own.find_positions(part, range, is_first_round);
            own.add_segment(part, range);
        }
    }
    wait_for_copies<0>();
    own.write(p.dk, own.dk, in.scale);
    own.write(p.dv, own.dv, 1);
}

template <int D> const char *launch_both(rille_context *context, const AttentionBackward &p) {
    TRY(launch(context, flash_query_gradients<D>, {query_tiles(p.in, 64), FLASH_THREADS, sizeof(QueryShared<D>)}, p));
    int64_t tiles = ceil_div(p.in.stored_keys, KEY_STEP<D>) * p.in.heads * p.in.batches;
    return launch(context, flash_key_gradients<D>, {tiles, FLASH_THREADS, sizeof(KeyShared<D>)}, p);
}

} // namespace

const char *flash_backward(rille_context *context, const AttentionBackward &p) {
    return with_head_dim(p.in, [&](auto width) { return launch_both<width.value>(context, p); });
}
