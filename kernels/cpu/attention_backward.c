// Attention's gradients, tile by tile, with the weights recomputed from the saved log-sum-exp.
// One thread takes a whole query head, so sums into keys that segments share have a fixed order.
#include "kernels/cpu/attention.h"

// A block's rows go in slices, which share the packed tile of keys and the sums of its gradients.
enum { SLICE_ROWS = 96 };

typedef struct {
    const segment *part;
    int64_t batch, head, first, rows;
} block;

// A name ending in _t is transposed.
typedef struct {
    matrix q_left, dout_left, scores, dweights, weights, dscores, transposed, dq, dk, dv;
    matrix head_dk, head_dv; // of every key row: the results' own rows are far apart, and lie beside other threads'
    panels q_right, dout_right, k_t, v_t, k;
    float *lse, *expected;
} scratch;

static scratch take_scratch(arena *from, rille_dtype dtype, int64_t width, int64_t key_rows) {
    scratch s;
    s.q_left = take_left(from, dtype, QUERY_BLOCK, width);
    s.dout_left = take_left(from, dtype, QUERY_BLOCK, width);
    s.scores = take_matrix(from, RILLE_F32, SLICE_ROWS, KEY_TILE);
    s.dweights = take_matrix(from, RILLE_F32, SLICE_ROWS, KEY_TILE);
    s.weights = take_left(from, dtype, SLICE_ROWS, KEY_TILE);
    s.dscores = take_left(from, dtype, SLICE_ROWS, KEY_TILE);
    s.transposed = take_left(from, dtype, KEY_TILE, SLICE_ROWS);
    s.dq = take_matrix(from, RILLE_F32, QUERY_BLOCK, width);
    s.dk = take_matrix(from, RILLE_F32, KEY_TILE, width);
    s.dv = take_matrix(from, RILLE_F32, KEY_TILE, width);
    s.head_dk = take_matrix(from, RILLE_F32, key_rows, width);
    s.head_dv = take_matrix(from, RILLE_F32, key_rows, width);
    s.q_right = take_panels(from, dtype, QUERY_BLOCK, width);
    s.dout_right = take_panels(from, dtype, QUERY_BLOCK, width);
    s.k_t = take_panels(from, dtype, width, KEY_TILE);
    s.v_t = take_panels(from, dtype, width, KEY_TILE);
    s.k = take_panels(from, dtype, KEY_TILE, width);
    s.lse = arena_take(from, QUERY_BLOCK * sizeof(float));
    s.expected = arena_take(from, QUERY_BLOCK * sizeof(float));
    return s;
}

static int64_t row_offset(tensor t, block b, int64_t row) {
    return head_offset(t, b.batch, b.part->first_query + b.first + row, b.head);
}

static lines query_lines(tensor t, block b) {
    return (lines){element_address(t, row_offset(t, b, 0)), t->dtype, t->strides[1], b.rows, last_size(t), NULL};
}

static void load_queries(const attention_backward_args *args, const scratch *s, block b) {
    const lines outs = query_lines(args->out, b);
    prefetch_rows((matrix){(void *)outs.data, outs.dtype, outs.stride}, outs.count, outs.length);
    pack_left_rows(s->q_left, query_lines(args->in.q, b));
    pack_left_rows(s->dout_left, query_lines(args->dout, b));
    pack_right_rows(s->q_right, query_lines(args->in.q, b), 0);
    pack_right_rows(s->dout_right, query_lines(args->dout, b), 0);
    clear_rows(s->dq, b.rows);
    int64_t width = last_size(args->out);
    for (int64_t row = 0; row < b.rows; row++) {
        int64_t at = row_offset(args->out, b, row);
        vec sum = vec_of(0);
        for (int64_t d = 0; d < width; d += LANES)
            sum = vec_fma(vec_load(args->out, at + d, width - d), vec_load(args->dout, at + d, width - d), sum);
        s->expected[row] = vec_sum(sum);
        s->lse[row] = (float)get(args->lse, row_offset(args->lse, b, row));
    }
}

// A block's rows from `first`, and the keys of a tile that any of them sees.
typedef struct {
    block b;
    int64_t first, first_key, keys;
} slice;

#ifdef HAS_PAIR_DOT
static void add_scaled_row(float *sums, tensor t, int64_t offset, float factor) {
    for (int64_t d = 0; d < last_size(t); d += LANES)
        vec_write(sums + d, vec_fma(vec_load(t, offset + d, last_size(t) - d), vec_of(factor), vec_read(sums + d)));
}

// The products take the scores' gradients in bf16. The few with a large weight lose enough by that to show in dq and
// dk, so what they lost is added apart.
static void add_roundings(const attention_inputs *in, const scratch *s, slice at, int64_t row, int64_t first_lane,
                          vec weight, vec dscore) {
    for (unsigned lanes = vec_lanes_above(weight, 1.0F / 32); lanes; lanes &= lanes - 1) {
        int64_t lane = __builtin_ctz(lanes), key = first_lane + lane;
        float lost = dscore[lane] - bf16_to_float(((const uint16_t *)s->dscores.data)[row * s->dscores.stride + key]);
        int64_t k_row = key_row(in, at.b.part, at.first_key + key), kv_head = at.b.head / heads_per_group(in);
        add_scaled_row(float_row(s->dq, at.first + row), in->k, head_offset(in->k, at.b.batch, k_row, kv_head), lost);
        add_scaled_row(float_row(s->dk, key), in->q, row_offset(in->q, at.b, at.first + row), lost);
    }
}
#endif

static void softmax_backward(const attention_inputs *in, const scratch *s, slice at, int64_t row) {
    const float *scores = float_row(s->scores, row), *dweights = float_row(s->dweights, row);
    const matrix weights = matrix_from(s->weights, row, 0), dscores = matrix_from(s->dscores, row, 0);
    const float lse = s->lse[at.first + row], expected = s->expected[at.first + row], scale = (float)in->scale;
    const key_range seen = seen_in_tile(in, at.b.part, at.b.first + at.first + row, at.first_key, at.keys);
    for (int64_t j = 0; j < at.keys; j += LANES) {
        vec weight = masked(vec_exp_of_negative(vec_read(scores + j) * scale - lse), seen, j, 0);
        vec dscore = weight * (vec_read(dweights + j) - expected) * scale;
        vec_write_as(weights.dtype, weights.data, j, weight);
        vec_write_as(dscores.dtype, dscores.data, j, dscore);
#ifdef HAS_PAIR_DOT
        if (dscores.dtype == RILLE_BF16)
            add_roundings(in, s, at, row, j, weight, dscore);
#endif
    }
}

// sums += factorsᵀ · right
static void add_transposed(const scratch *s, matrix sums, matrix factors, panels right, int64_t rows, int64_t keys,
                           int64_t width) {
    pack_left_columns(s->transposed, (lines){factors.data, factors.dtype, factors.stride, rows, keys, NULL});
    multiply(sums, sums, s->transposed, right, keys, width, rows);
}

static void slice_backward(const attention_inputs *in, const scratch *s, block b, int64_t first, int64_t first_key,
                           int64_t tile_keys) {
    int64_t rows = min_i64(SLICE_ROWS, b.rows - first), width = last_size(in->q);
    int64_t keys = min_i64(tile_keys, visible_keys(in, b.part, b.first + first + rows - 1) - first_key);
    if (keys <= 0 || first_key + keys <= passed_keys(in, b.part, b.first + first))
        return;
    int64_t padded = round_up(keys, LANES);
    multiply(s->scores, (matrix){0}, matrix_from(s->q_left, first, 0), s->k_t, rows, padded, width);
    multiply(s->dweights, (matrix){0}, matrix_from(s->dout_left, first, 0), s->v_t, rows, padded, width);
    for (int64_t row = 0; row < rows; row++)
        softmax_backward(in, s, (slice){b, first, first_key, keys}, row);
    matrix dq = matrix_from(s->dq, first, 0);
    multiply(dq, dq, s->dscores, s->k, rows, width, keys);
    add_transposed(s, s->dv, s->weights, panels_from(s->dout_right, first, 0), rows, keys, width);
    add_transposed(s, s->dk, s->dscores, panels_from(s->q_right, first, 0), rows, keys, width);
}

// Adds a tile's sums to its keys' gradients, and clears them for the next tile.
static void flush_sums(const attention_inputs *in, block b, matrix totals, matrix sums, int64_t first_key,
                       int64_t keys) {
    for (int64_t key = 0, width = last_size(in->q); key < keys; key++) {
        float *to = float_row(totals, key_row(in, b.part, first_key + key)), *from = float_row(sums, key);
        for (int64_t d = 0; d < width; d += LANES) {
            vec_write(to + d, vec_read(to + d) + vec_read(from + d));
            vec_write(from + d, vec_of(0));
        }
    }
}

static void block_backward(const attention_backward_args *args, const scratch *s, block b) {
    const attention_inputs *in = &args->in;
    int64_t kv_head = b.head / heads_per_group(in), all_keys = visible_keys(in, b.part, b.first + b.rows - 1);
    load_queries(args, s, b);
    int64_t first_tile = passed_keys(in, b.part, b.first) / KEY_TILE;
    for (int64_t first_key = first_tile * KEY_TILE; first_key < all_keys; first_key += KEY_TILE) {
        int64_t keys = min_i64(KEY_TILE, all_keys - first_key);
        lines k = key_lines(in, in->k, b.part, b.batch, kv_head, first_key, keys);
        pack_right_columns(s->k_t, k, 0);
        pack_right_rows(s->k, k, 0);
        pack_right_columns(s->v_t, key_lines(in, in->v, b.part, b.batch, kv_head, first_key, keys), 0);
        for (int64_t first = 0; first < b.rows; first += SLICE_ROWS)
            slice_backward(in, s, b, first, first_key, keys);
        flush_sums(in, b, s->head_dv, s->dv, first_key, keys);
        flush_sums(in, b, s->head_dk, s->dk, first_key, keys);
    }
    for (int64_t row = 0; row < b.rows; row++)
        store_row(args->dq, row_offset(args->dq, b, row), float_row(s->dq, row), 1);
}

static void head_backward(const attention_backward_args *args, const scratch *s, int64_t batch, int64_t head) {
    int64_t key_rows = args->dk->shape[1];
    clear_rows(s->head_dk, key_rows);
    clear_rows(s->head_dv, key_rows);
    for (int64_t i = 0; i < args->in.segments->shape[0]; i++) {
        const segment *part = segment_at(&args->in, i);
        for (int64_t first = 0; first < part->queries; first += QUERY_BLOCK)
            block_backward(args, s, (block){part, batch, head, first, min_i64(QUERY_BLOCK, part->queries - first)});
    }
    for (int64_t row = 0; row < key_rows; row++) {
        store_row(args->dk, head_offset(args->dk, batch, row, head), float_row(s->head_dk, row), 1);
        store_row(args->dv, head_offset(args->dv, batch, row, head), float_row(s->head_dv, row), 1);
    }
}

CPU_BODY(attention_backward) {
    tensor q = args->in.q;
    int threads = team_size(context, q->count * 32);
    arena one = {0};
    take_scratch(&one, q->dtype, last_size(q), args->dk->shape[1]);
    char *memory = context->workspace(context, (size_t)threads * one.used);
    if (!memory)
        return NO_WORKSPACE;
#pragma omp parallel num_threads(threads)
    {
        scratch s = take_scratch(&(arena){memory + (size_t)omp_get_thread_num() * one.used, 0}, q->dtype, last_size(q),
                                 args->dk->shape[1]);
        clear_rows(s.dk, KEY_TILE);
        clear_rows(s.dv, KEY_TILE);
#pragma omp for schedule(dynamic) nowait
        for (int64_t task = 0; task < q->shape[0] * q->shape[2]; task++)
            head_backward(args, &s, task / q->shape[2], task % q->shape[2]);
    }
    return NULL;
}
