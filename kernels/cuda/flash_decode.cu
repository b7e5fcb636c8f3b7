// Flash attention for decoding, where a segment has few rows and the time goes into reading keys and values. A block
// takes 16 rows, and keeps several tiles on their way from memory.
//
// The warps share out the keys for the scores, and then the head's columns for the result. Neither splits a sum, so a
// query has the same bits as in flash_forward.cu.
#include "kernels/cuda/flash_softmax.cuh"

namespace {

template <int D> struct Shared {
    // Tiles of keys and of values take turns in a ring of stages. One is in use while the others fill, with those of
    // the next AHEAD steps. More would not fit into 99 KB, or would leave room for too few blocks.
    static constexpr int AHEAD = D == 64 ? 3 : 2, STAGES = 2 * AHEAD + 1;
    Tile<KEY_STEP<D>, D> stages[STAGES];
    Tile<DECODE_ROWS, D> q;
    float4 scores[KEY_STEP<D> / 8][WARP]; // each lane's part of each 8 keys
};

// Gives a block its keys and values in turn. Each tile is one group of copies, even past the last key.
template <int D> struct Pipeline {
    static constexpr int STEP = KEY_STEP<D>, AHEAD = Shared<D>::AHEAD, STAGES = Shared<D>::STAGES;
    const Attention &p;
    const QueryTile<DECODE_ROWS> &own;
    Shared<D> &shared;
    int first_key, keys; // of the step that is fetched next, and in all
    int stage = 0;       // that is filled next
    KeyRows<D> rows = {};

    DEVICE void start() {
        rows.look_up(p, own.part, first_key, keys);
        UNROLL
        for (int step = 0; step < AHEAD; step++) {
            fetch(p.k);
            fetch_values();
        }
    }

    // Each tile lasts until the next is taken.
    DEVICE const Tile<STEP, D> &take_keys() {
        wait();
        fetch(p.k);
        return shared.stages[stage];
    }
    DEVICE const Tile<STEP, D> &take_values() {
        wait();
        fetch_values();
        return shared.stages[stage];
    }

  private:
    DEVICE void wait() const {
        wait_for_copies<STAGES - 2>();
        __syncthreads(); // the oldest stage is whole, and the one before it is free
    }
    DEVICE void fetch(const Heads &tensor) {
        if (first_key < keys)
            rows.fetch(p, tensor, tensor.at<bf16>(own.batch, 0, own.kv_head), shared.stages[stage]);
        commit_copies();
        stage = stage == STAGES - 1 ? 0 : stage + 1;
    }
    // The next step's rows are looked up last, so they arrive during the softmax. Any earlier, and ptxas would have
    // these copies wait for them too.
    DEVICE void fetch_values() {
        fetch(p.v);
        first_key += STEP;
        rows.look_up(p, own.part, first_key, keys);
    }
};

// A warp scores 16 of the keys, for all warps to read after the next barrier.
template <int D> DEVICE void share_scores(Shared<D> &shared, const Tile<KEY_STEP<D>, D> &keys) {
    if (16 * warp() >= KEY_STEP<D>)
        return;
    float scores[1][2][4] = {};
    add_row_products(scores, shared.q, 0, keys, 16 * warp());
    UNROLL
    for (int n = 0; n < 2; n++) {
        const float(&own)[4] = scores[0][n];
        shared.scores[2 * warp() + n][lane()] = float4{own[0], own[1], own[2], own[3]};
    }
}

template <int N> DEVICE void read_scores(float (&scores)[N][4], const float4 (&shared)[N][WARP]) {
    UNROLL
    for (int n = 0; n < N; n++) {
        const float4 own = shared[n][lane()];
        memcpy(scores[n], &own, sizeof own);
    }
}

template <int D>
__global__ void __launch_bounds__(FLASH_THREADS, 1) flash_attend_few(const __grid_constant__ Attention p) {
    // Tensor cores take 16 columns at a time, so heads of 96 go to three warps.
    constexpr int STEP = KEY_STEP<D>, COLUMNS = D == 96 ? 32 : D / 4;
    p.report_flaws();
    const QueryTile<DECODE_ROWS> own(p, blockIdx.x);
    if (own.rows == 0)
        return;
    Shared<D> &shared = *shared_memory<Shared<D>>();
    const int start = own.first_key(p, STEP), keys = own.visible_keys(p, DECODE_ROWS - 1);
    fetch_rows(shared.q, [&](int row) { return own.of<bf16>(p, p.q, row); });
    Pipeline<D> pipeline = {p, own, shared, start, keys};
    pipeline.start();

    const int first_column = warp() * COLUMNS, seen_by_all = own.visible_keys(p, 0);
    const int visible[2] = {own.visible_keys(p, sum_row(0)), own.visible_keys(p, sum_row(2))};
    float out[1][COLUMNS / 8][4] = {}, largest[2] = {NO_SCORE, NO_SCORE}, total[2] = {};
    for (int first_key = start; first_key < keys; first_key += STEP) {
        share_scores(shared, pipeline.take_keys());
        const Tile<STEP, D> &values = pipeline.take_values();
        if (first_column >= D)
            continue;
        float scores[1][STEP / 8][4];
        read_scores(scores[0], shared.scores);
        UNROLL
        for (int h = 0; h < 2; h++) {
            if (8 * h >= own.rows) // most groups have at most 8 heads
                break;
            if (first_key + STEP > seen_by_all || first_key < keys - p.window)
                mask_row(p, scores[0], h, visible[h] - first_key);
            softmax_step(p, scores[0], out[0], h, largest[h], total[h]);
        }
        add_weighted_rows(out, scores, values, first_column);
    }
    if (first_column >= D)
        return;

    UNROLL
    for (int h = 0; h < 2; h++) {
        const int row = sum_row(2 * h), column = first_column + sum_column(0);
        const float lse = finish_row(out[0], h, largest[h], total[h]);
        if (row >= own.rows)
            continue;
        if (column == 0)
            p.lse[own.statistic(p, row)] = lse;
        bf16 *to = own.of<bf16>(p, p.out, row) + column;
        UNROLL
        for (int n = 0; n < COLUMNS / 8; n++)
            *reinterpret_cast<uint32_t *>(to + 8 * n) = pack_bf16(out[0][n][2 * h], out[0][n][2 * h + 1]);
    }
}

} // namespace

const char *flash_decode(rille_context *context, const Attention &p) {
    return with_head_dim(p, [&](auto width) {
        constexpr int D = width.value;
        static_assert(sizeof(Shared<D>) <= 99 << 10, "the most that sm_86, sm_89 and sm_120 give a block");
        return launch(context, flash_attend_few<D>, {query_tiles(p, DECODE_ROWS), FLASH_THREADS, sizeof(Shared<D>)}, p);
    });
}
