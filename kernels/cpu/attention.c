// Flash attention: a block of queries meets one tile of keys at a time, with a running softmax.
#include "kernels/cpu/attention.h"

enum { ROWS_AT_ONCE = 2 * TILE_ROWS };

// A segment's rows run through the heads of a group first, so that the group shares each packed tile of keys.
typedef struct {
    const segment *part;
    int64_t first, rows;
} block;

typedef struct {
    matrix queries, scores, weights, sums;
    panels keys, values;
    float *largest;
    vec *totals;
} scratch;

static scratch take_scratch(arena *from, rille_dtype dtype, int64_t width) {
    scratch s;
    s.queries = take_left(from, dtype, QUERY_BLOCK, width);
    s.scores = take_matrix(from, RILLE_F32, ROWS_AT_ONCE, KEY_TILE);
    s.weights = take_left(from, dtype, ROWS_AT_ONCE, KEY_TILE);
    s.sums = take_matrix(from, RILLE_F32, QUERY_BLOCK, width);
    s.keys = take_panels(from, dtype, width, KEY_TILE);
    s.values = take_panels(from, dtype, KEY_TILE, width);
    s.largest = arena_take(from, QUERY_BLOCK * sizeof(float));
    s.totals = arena_take(from, QUERY_BLOCK * sizeof(vec));
    return s;
}

// Turns the first `visible` of `keys` scores into weights, and rescales what the row has summed so far.
static void softmax_step(const scratch *s, int64_t row, float *scores, matrix weights, int64_t visible, int64_t keys,
                         float scale, int64_t width) {
    vec peak = vec_of(s->largest[row]);
    for (int64_t j = 0; j < keys; j += LANES) {
        vec scaled = vec_read(scores + j) * scale;
        if (j + LANES > visible)
            scaled = vec_select(vec_first(visible - j), scaled, vec_of(-INFINITY));
        vec_write(scores + j, scaled);
        peak = vec_max(scaled, peak);
    }
    float largest = vec_largest(peak);
    vec total = s->totals[row];
    if (largest != s->largest[row]) {
        vec decay = vec_exp(vec_of(s->largest[row] - largest));
        float *sums = float_row(s->sums, row);
        for (int64_t d = 0; d < width; d += LANES)
            vec_write(sums + d, vec_read(sums + d) * decay);
        total *= decay;
        s->largest[row] = largest;
    }
    for (int64_t j = 0; j < keys; j += LANES) {
        vec weight = vec_exp(vec_read(scores + j) - largest);
        total += weight;
        vec_store_as(weights.dtype, weights.data, j, LANES, weight);
    }
    s->totals[row] = total;
}

static void attend_to_tile(const attention_inputs *in, const scratch *s, block b, int64_t first_key,
                           int64_t tile_keys) {
    int64_t group = heads_per_group(in), width = last_size(in->q);
    for (int64_t row = 0; row < b.rows; row += ROWS_AT_ONCE) {
        int64_t rows = min_i64(ROWS_AT_ONCE, b.rows - row);
        int64_t keys = min_i64(tile_keys, visible_keys(in, b.part, (b.first + row + rows - 1) / group) - first_key);
        if (keys <= 0)
            continue;
        multiply(s->scores, (matrix){0}, matrix_from(s->queries, row, 0), s->keys, rows, round_up(keys, TILE_COLUMNS),
                 width);
        for (int64_t i = 0; i < rows; i++) {
            int64_t visible = min_i64(keys, visible_keys(in, b.part, (b.first + row + i) / group) - first_key);
            softmax_step(s, row + i, float_row(s->scores, i), matrix_from(s->weights, i, 0), visible, keys,
                         (float)in->scale, width);
        }
        matrix sums = matrix_from(s->sums, row, 0);
        multiply(sums, sums, s->weights, s->values, rows, width, keys);
    }
}

static int64_t row_offset(const attention_inputs *in, tensor t, block b, int64_t batch, int64_t kv_head, int64_t row) {
    int64_t group = heads_per_group(in), index = b.first + row;
    return head_offset(t, batch, b.part->first_query + index / group, kv_head * group + index % group);
}

static void attend(const attention_args *args, const scratch *s, block b, int64_t batch, int64_t kv_head) {
    const attention_inputs *in = &args->in;
    for (int64_t row = 0; row < b.rows; row++) {
        const void *query = element_address(in->q, row_offset(in, in->q, b, batch, kv_head, row));
        pack_left_rows(matrix_from(s->queries, row, 0), (lines){query, in->q->dtype, 0, 1, last_size(in->q), NULL});
        s->largest[row] = -INFINITY;
        s->totals[row] = vec_of(0);
    }
    memset(s->sums.data, 0, (size_t)(b.rows * s->sums.stride) * sizeof(float));

    int64_t keys = visible_keys(in, b.part, (b.first + b.rows - 1) / heads_per_group(in));
    for (int64_t first = 0; first < keys; first += KEY_TILE) {
        int64_t count = min_i64(KEY_TILE, keys - first);
        pack_right_columns(s->keys, key_lines(in, in->k, b.part, batch, kv_head, first, count));
        pack_right_rows(s->values, key_lines(in, in->v, b.part, batch, kv_head, first, count));
        attend_to_tile(in, s, b, first, count);
    }

    for (int64_t row = 0; row < b.rows; row++) {
        float total = vec_sum(s->totals[row]);
        store_row(args->out, row_offset(in, args->out, b, batch, kv_head, row), float_row(s->sums, row), 1 / total);
        set(args->lse, row_offset(in, args->lse, b, batch, kv_head, row), s->largest[row] + logf(total));
    }
}

// Returns how many blocks there are, and lists them if `blocks` is given.
static int64_t list_blocks(const attention_inputs *in, block *blocks) {
    int64_t count = 0;
    for (int64_t i = 0; i < in->segments->shape[0]; i++) {
        int64_t rows = segment_at(in, i)->queries * heads_per_group(in);
        for (int64_t first = 0; first < rows; first += QUERY_BLOCK, count++) {
            if (blocks)
                blocks[count] = (block){segment_at(in, i), first, min_i64(QUERY_BLOCK, rows - first)};
        }
    }
    return count;
}

CPU_BODY(attention) {
    const attention_inputs *in = &args->in;
    int64_t width = last_size(in->q), kv_heads = in->k->shape[2], block_count = list_blocks(in, NULL);
    int threads = team_size(context, args->out->count * 32);
    arena one = {0};
    take_scratch(&one, in->q->dtype, width);
    char *memory = context->workspace(context, (size_t)threads * one.used + (size_t)block_count * sizeof(block));
    if (!memory)
        return NO_WORKSPACE;
    block *blocks = (block *)(memory + (size_t)threads * one.used);
    list_blocks(in, blocks);
#pragma omp parallel num_threads(threads)
    {
        scratch s = take_scratch(&(arena){memory + (size_t)omp_get_thread_num() * one.used, 0}, in->q->dtype, width);
#pragma omp for schedule(dynamic)
        for (int64_t task = 0; task < in->q->shape[0] * kv_heads * block_count; task++) {
            // Last blocks first: under a causal mask they are the longest.
            int64_t head = task / block_count;
            attend(args, &s, blocks[block_count - 1 - task % block_count], head / kv_heads, head % kv_heads);
        }
    }
    return NULL;
}
