// What the attention kernels share: their parameters, and how a block finds its queries in segments that only the
// device can read.
//
// The query heads of one key head go together, so that they read its keys once: a segment has queries × group "rows",
// with the heads of each query adjacent. That also fills a tile better in decode, where a segment is one query.
#pragma once

#include "kernels/cuda/packs.cuh"

// [B, S or K, heads, D]
struct Heads {
    void *data;
    int64_t batch_stride, row_stride, head_stride;

    Heads(tensor t)
        : data(t->data), batch_stride(t->strides[0]), row_stride(t->strides[1]), head_stride(t->strides[2]) {}

    template <class T> DEVICE T *at(int64_t batch, int64_t row, int head) const {
        return static_cast<T *>(data) + batch * batch_stride + row * row_stride + head * head_stride;
    }
};

// More keys than any segment has.
constexpr int NO_WINDOW = 1 << 30;

struct Attention {
    Heads q, k, v, out;
    float *lse;
    segment_list segments;
    const int32_t *key_rows;
    int batches, heads, kv_heads, group, width, stored_keys, window;
    float scale;
    Reporter reporter;

    // An upper bound on the tiles of ROWS rows. Segment i has the slots from `first_slot` on: enough, and in order.
    __host__ __device__ int64_t slots(int rows) const {
        return segments.queries * group / rows + segments.count;
    }
    DEVICE int64_t first_slot(int64_t index, int rows) const {
        return int64_t(segments.parts[index].first_query) * group / rows + index;
    }

    // Where a key of a segment is stored, unchecked.
    DEVICE int key_row(const segment &part, int key) const {
        return key_rows ? key_rows[part.first_key + key] : part.first_key + key;
    }
    DEVICE bool is_stored(int row) const {
        return unsigned(row) < unsigned(stored_keys);
    }
    DEVICE int visible_keys(const segment &part, int query) const {
        return segments.causal ? part.keys - part.queries + query + 1 : part.keys;
    }
    // How many of those lie before the query's window.
    DEVICE int passed_keys(const segment &part, int query) const {
        return max(0, visible_keys(part, query) - window);
    }
    // Whether a query sees the key that is `distance` before the last of its visible keys.
    DEVICE bool is_in_window(int distance) const {
        return unsigned(distance) < unsigned(window);
    }
    // The query from which on a key is visible. Negative for a key that is older than the segment's queries.
    DEVICE int first_query_of(const segment &part, int key) const {
        return segments.causal ? key - (part.keys - part.queries) : 0;
    }
    // The segment, up to the last query whose window has not passed this key.
    DEVICE segment until_passed(const segment &part, int key) const {
        int beyond = max(0, part.queries - (first_query_of(part, key) + window));
        return {part.first_query, part.queries - beyond, part.first_key, part.keys - beyond};
    }
    // In the contiguous [B, S, H] tensors.
    DEVICE int64_t statistic(int64_t batch, int64_t query, int head) const {
        return (batch * segments.queries + query) * heads + head;
    }

    // The whole grid does this together. The kernels themselves only pass over what is wrong.
    DEVICE void report_flaws() const {
        const int64_t threads = int64_t(gridDim.x) * blockDim.x;
        for (int64_t i = grid_thread(); i < segments.count; i += threads)
            reporter.report(segment_flaw(&segments, i));
        if (!key_rows)
            return;
        const unsigned count = unsigned(segments.count), shares = max(1u, gridDim.x / count);
        for (unsigned job = blockIdx.x; job < count * shares; job += gridDim.x) {
            if (!segment_flaw(&segments, job / shares))
                report_stray_rows(segments.parts[job / shares], job % shares, shares);
        }
    }

    // A block looks at its share of the rows that a segment lists. Without its sign a negative row is the largest, so
    // one maximum finds a stray at either end, and no load waits for a branch on the one before.
    DEVICE void report_stray_rows(const segment &part, unsigned share, unsigned shares) const {
        constexpr int AT_ONCE = 8;
        const int64_t first = int64_t(share) * blockDim.x + threadIdx.x, step = int64_t(shares) * blockDim.x;
        unsigned largest = 0;
        for (int64_t key = first; key < part.keys; key += AT_ONCE * step) {
            UNROLL
            for (int i = 0; i < AT_ONCE; i++)
                largest = max(largest, unsigned(key_row(part, int(min_i64(key + i * step, part.keys - 1)))));
        }
        if (first < part.keys)
            reporter.accepts(int32_t(largest), stored_keys);
    }
};

// Up to ROWS rows of one segment, for one key head of one batch entry.
template <int ROWS> struct QueryTile {
    segment part;
    int batch, kv_head, first_row, rows; // no rows: the slot is unused

    // The last slots come first, since under a causal mask they take longest.
    DEVICE QueryTile(const Attention &p, int64_t number) {
        int64_t per_slot = int64_t(p.batches) * p.kv_heads, slot = p.slots(ROWS) - 1 - number / per_slot, index = 0;
        kv_head = int(number % p.kv_heads);
        batch = int(number % per_slot / p.kv_heads);
        for (int64_t beyond = p.segments.count; beyond - index > 1;) {
            int64_t middle = (index + beyond) / 2;
            (p.first_slot(middle, ROWS) <= slot ? index : beyond) = middle;
        }
        part = p.segments.parts[index];
        int64_t before = (slot - p.first_slot(index, ROWS)) * ROWS, left = int64_t(part.queries) * p.group - before;
        bool is_used = before >= 0 && left > 0 && !segment_flaw(&p.segments, index);
        first_row = is_used ? int(before) : 0;
        rows = is_used ? int(min_i64(ROWS, left)) : 0;
    }

    // Rows past the end repeat the last.
    DEVICE int query(const Attention &p, int row) const {
        return (first_row + min(row, rows - 1)) / p.group;
    }
    DEVICE int head(const Attention &p, int row) const {
        return kv_head * p.group + (first_row + min(row, rows - 1)) % p.group;
    }
    DEVICE int visible_keys(const Attention &p, int row) const {
        return p.visible_keys(part, query(p, row));
    }
    // Where the first row's window starts, rounded down: a key's place in a step then depends on its position alone.
    DEVICE int first_key(const Attention &p, int step) const {
        return p.passed_keys(part, query(p, 0)) / step * step;
    }
    template <class T> DEVICE T *of(const Attention &p, const Heads &tensor, int row) const {
        return tensor.at<T>(batch, part.first_query + query(p, row), head(p, row));
    }
    DEVICE int64_t statistic(const Attention &p, int row) const {
        return p.statistic(batch, part.first_query + query(p, row), head(p, row));
    }
};

inline int64_t query_tiles(const Attention &p, int rows) {
    return p.segments.count == 0 ? 0 : p.slots(rows) * p.kv_heads * p.batches;
}

// Backward gives each tile of stored keys to one block, which sums over every segment that lists any of them, in
// order. So segments may share keys, and no sum needs atomics.
constexpr int KEY_TILE = 64;

// The first and the last of the keys that a segment's queries see in one tile of stored keys. All ones if there is
// none.
struct KeyRange {
    unsigned first;
    int last;
};

struct AttentionBackward {
    Attention in;
    Heads dout, dq, dk, dv;
    float *expected;  // [B, S, H]: dout · out
    KeyRange *ranges; // [tiles of stored keys, segments]
};

// The rows of a tile in the kernel for decoding.
constexpr int DECODE_ROWS = 16;

// On tensor cores, for bf16 heads of 64, 96, 128 or 256.
const char *flash_forward(rille_context *context, const Attention &p);
const char *flash_decode(rille_context *context, const Attention &p);
const char *flash_backward(rille_context *context, const AttentionBackward &p);
// For any other.
const char *general_forward(rille_context *context, const Attention &p, tensor q);
const char *general_backward(rille_context *context, const AttentionBackward &p, tensor q);
