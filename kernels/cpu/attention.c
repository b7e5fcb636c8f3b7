// Flash attention: a block of queries meets one tile of keys at a time, with a running softmax.
#include "kernels/cpu/attention.h"

enum { ROWS_AT_ONCE = 4 * TILE_ROWS, MOST_PIECES = 16 };

// Some rows of a segment. They run through the heads of a group first, so that the group shares each packed tile.
typedef struct {
    const segment *part;
    int64_t first, rows;
    int64_t place; // of its first row in its block
} piece;

// Up to QUERY_BLOCK rows. Its pieces start with the same keys, as a prompt's samples do, and those are packed once.
typedef struct {
    const piece *pieces;
    int64_t count;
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

// Turns the scores that a row sees, of `keys`, into weights, and rescales what the row has summed so far.
static void softmax_step(const scratch *s, int64_t row, float *scores, matrix weights, key_range seen, int64_t keys,
                         float scale, int64_t width) {
    vec peak = vec_of(s->largest[row]);
    for (int64_t j = 0; j < keys; j += LANES) {
        vec scaled = vec_read(scores + j) * scale;
        scaled = masked(scaled, seen, j, -INFINITY);
        vec_write(scores + j, scaled);
        peak = vec_max(scaled, peak);
    }
    float largest = vec_largest(peak);
    vec total = s->totals[row];
    if (largest != s->largest[row] && s->largest[row] > -INFINITY) {
        vec decay = vec_exp_of_negative(vec_of(s->largest[row] - largest));
        float *sums = float_row(s->sums, row);
        for (int64_t d = 0; d < width; d += LANES)
            vec_write(sums + d, vec_read(sums + d) * decay);
        total *= decay;
    }
    s->largest[row] = largest;
    float shift = largest == -INFINITY ? 0 : largest; // its window may start in a later tile
    for (int64_t j = 0; j < keys; j += LANES) {
        vec weight = vec_exp_of_negative(vec_read(scores + j) - shift);
        total += weight;
        vec_write_as(weights.dtype, weights.data, j, weight);
    }
    s->totals[row] = total;
}

static void attend_to_tile(const attention_inputs *in, const scratch *s, piece p, int64_t first_key,
                           int64_t tile_keys) {
    int64_t group = heads_per_group(in), width = last_size(in->q);
    for (int64_t row = 0; row < p.rows; row += ROWS_AT_ONCE) {
        int64_t rows = min_i64(ROWS_AT_ONCE, p.rows - row), place = p.place + row;
        int64_t keys = min_i64(tile_keys, visible_keys(in, p.part, (p.first + row + rows - 1) / group) - first_key);
        if (keys <= 0 || first_key + keys <= passed_keys(in, p.part, (p.first + row) / group))
            continue;
        multiply(s->scores, (matrix){0}, matrix_from(s->queries, place, 0), s->keys, rows, round_up(keys, LANES),
                 width);
        for (int64_t i = 0; i < rows; i++) {
            key_range seen = seen_in_tile(in, p.part, (p.first + row + i) / group, first_key, keys);
            softmax_step(s, place + i, float_row(s->scores, i), matrix_from(s->weights, i, 0), seen, keys,
                         (float)in->scale, width);
        }
        matrix sums = matrix_from(s->sums, place, 0);
        multiply(sums, sums, s->weights, s->values, rows, width, keys);
    }
}

static int64_t row_offset(const attention_inputs *in, tensor t, piece p, int64_t batch, int64_t kv_head, int64_t row) {
    int64_t group = heads_per_group(in), index = p.first + row;
    return head_offset(t, batch, p.part->first_query + index / group, kv_head * group + index % group);
}

static void load_queries(const attention_inputs *in, const scratch *s, piece p, int64_t batch, int64_t kv_head) {
    for (int64_t row = 0, place = p.place; row < p.rows; row++, place++) {
        const void *query = element_address(in->q, row_offset(in, in->q, p, batch, kv_head, row));
        pack_left_rows(matrix_from(s->queries, place, 0), (lines){query, in->q->dtype, 0, 1, last_size(in->q), NULL});
        s->largest[place] = -INFINITY;
        s->totals[place] = vec_of(0);
    }
    clear_rows(matrix_from(s->sums, p.place, 0), p.rows);
}

static void store_results(const attention_args *args, const scratch *s, piece p, int64_t batch, int64_t kv_head) {
    for (int64_t row = 0, place = p.place; row < p.rows; row++, place++) {
        float total = vec_sum(s->totals[place]);
        int64_t offset = row_offset(&args->in, args->out, p, batch, kv_head, row);
        store_row(args->out, offset, float_row(s->sums, place), 1 / total);
        set(args->lse, row_offset(&args->in, args->lse, p, batch, kv_head, row), s->largest[place] + logf(total));
    }
}

static int64_t common_lines(lines a, lines b) {
    int64_t count = 0, most = a.index && b.index ? min_i64(a.count, b.count) : 0;
    while (count < most && a.index[count] == b.index[count])
        count++;
    return count;
}

// False if no piece reaches this tile of keys.
static bool attend_block_to_tile(const attention_inputs *in, const scratch *s, block b, int64_t batch, int64_t kv_head,
                                 int64_t first) {
    lines packed = {0};
    bool is_reached = false;
    for (const piece *p = b.pieces; p < b.pieces + b.count; p++) {
        int64_t count =
            min_i64(KEY_TILE, visible_keys(in, p->part, (p->first + p->rows - 1) / heads_per_group(in)) - first);
        is_reached |= count > 0;
        if (count <= 0 || first + count <= passed_keys(in, p->part, p->first / heads_per_group(in)))
            continue;
        lines keys = key_lines(in, in->k, p->part, batch, kv_head, first, count);
        int64_t kept = common_lines(packed, keys);
        pack_right_columns(s->keys, keys, kept);
        pack_right_rows(s->values, key_lines(in, in->v, p->part, batch, kv_head, first, count), kept);
        attend_to_tile(in, s, *p, first, count);
        packed = keys;
    }
    return is_reached;
}

static void attend(const attention_args *args, const scratch *s, block b, int64_t batch, int64_t kv_head) {
    for (int64_t i = 0; i < b.count; i++)
        load_queries(&args->in, s, b.pieces[i], batch, kv_head);
    for (int64_t first = 0; attend_block_to_tile(&args->in, s, b, batch, kv_head, first);)
        first += KEY_TILE;
    for (int64_t i = 0; i < b.count; i++)
        store_results(args, s, b.pieces[i], batch, kv_head);
}

static int64_t count_pieces(const attention_inputs *in, int64_t block_rows) {
    int64_t count = 0;
    for (int64_t i = 0; i < in->segments->shape[0]; i++)
        count += ceil_div(segment_at(in, i)->queries * heads_per_group(in), block_rows);
    return count;
}

// Returns how many blocks there are.
static int64_t list_blocks(const attention_inputs *in, int64_t block_rows, int64_t most_pieces, piece *pieces,
                           block *blocks) {
    int64_t count = 0, used = 0;
    for (int64_t i = 0; i < in->segments->shape[0]; i++) {
        const segment *part = segment_at(in, i);
        for (int64_t first = 0, rows = part->queries * heads_per_group(in); first < rows; first += block_rows) {
            int64_t some = min_i64(block_rows, rows - first);
            bool joins = count > 0 && blocks[count - 1].count < most_pieces && used + some <= block_rows &&
                         key_row(in, part, 0) == key_row(in, blocks[count - 1].pieces->part, 0);
            if (!joins) {
                blocks[count++] = (block){pieces, 0};
                used = 0;
            }
            *pieces++ = (piece){part, first, some, used};
            blocks[count - 1].count++;
            used += some;
        }
    }
    return count;
}

CPU_BODY(attention) {
    const attention_inputs *in = &args->in;
    int threads = team_size(context, args->out->count * 32);
    int64_t width = last_size(in->q), kv_heads = in->k->shape[2], heads = in->q->shape[0] * kv_heads;
    // Larger blocks pack less, but each thread should get several.
    int64_t tasks = (int64_t)4 * threads;
    int64_t block_rows = min_i64(QUERY_BLOCK, round_up(args->lse->count / tasks + 1, ROWS_AT_ONCE));
    int64_t piece_count = count_pieces(in, block_rows);
    int64_t most_pieces = min_i64(MOST_PIECES, piece_count * heads / tasks);

    arena one = {0};
    take_scratch(&one, in->q->dtype, width);
    size_t lists = (size_t)piece_count * (sizeof(piece) + sizeof(block));
    char *memory = context->workspace(context, (size_t)threads * one.used + lists);
    if (!memory)
        return NO_WORKSPACE;
    piece *pieces = (piece *)(memory + (size_t)threads * one.used);
    block *blocks = (block *)(pieces + piece_count);
    int64_t block_count = list_blocks(in, block_rows, most_pieces, pieces, blocks);
#pragma omp parallel num_threads(threads)
    {
        scratch s = take_scratch(&(arena){memory + (size_t)omp_get_thread_num() * one.used, 0}, in->q->dtype, width);
#pragma omp for schedule(dynamic) nowait
        for (int64_t task = 0; task < heads * block_count; task++) {
            // Last blocks first: under a causal mask they are the longest.
            int64_t head = task / block_count;
            attend(args, &s, blocks[block_count - 1 - task % block_count], head / kv_heads, head % kv_heads);
        }
    }
    return NULL;
}
