// A product with an int8 matrix: quantizes the rows of x, and then shares out blocks of rows times 64 columns.
#include "kernels/cpu/groups.h"
#include "kernels/cpu/int8.h"
#include "kernels/cpu/shares.h"
#include "kernels/fusion.h"

enum {
    BLOCK_ROWS = 96 * TILE_ROWS, // backward transposes the codes for each
    PASS_DEPTH = 2048,           // its codes stay in the second-level cache
};

// Rows that meet the same matrix. With experts, a place is a pick's in their sorted order.
typedef struct {
    int64_t expert, place, rows;
} row_block;

typedef struct {
    vec *row;            // before it is rounded
    float *totals;       // [BLOCK_ROWS][64]
    uint8_t *transposed; // one pass of the codes, for backward
    panels up;
} scratch;

typedef struct {
    const int8_matmul_args *args;
    int threads;
    int64_t depth, panels, block_count;
    groups groups;
    row_block *blocks;
    share *shares;
    quantized_rows left; // by place
    matrix low;
    char *scratches;
    size_t scratch_bytes;
} plan;

static scratch take_scratch(const plan *p, arena *from) {
    scratch s = {.row = arena_take(from, p->depth * (int64_t)sizeof(float))};
    s.totals = arena_take(from, (int64_t)sizeof(float) * BLOCK_ROWS * INT8_BLOCK);
    s.transposed = arena_take(from, p->args->backward ? PASS_DEPTH * INT8_BLOCK : 0);
    if (p->args->low)
        s.up = take_panels(from, p->args->low->dtype, p->args->up->shape[0], INT8_BLOCK);
    return s;
}

static plan plan_for(const int8_matmul_args *args, int threads, arena *memory) {
    int64_t rows = args->out->shape[0], experts = args->codes->shape[0];
    plan p = {.args = args, .threads = threads, .depth = round_up(last_size(args->x), INT8_BLOCK)};
    p.panels = ceil_div(last_size(args->out), INT8_BLOCK);
    if (args->experts)
        p.groups = take_groups(memory, experts, rows);
    p.blocks = arena_take(memory, (rows / BLOCK_ROWS + 2 * experts) * (int64_t)sizeof(row_block));
    p.shares = arena_take(memory, threads * (int64_t)sizeof(share));
    p.left.stride = p.depth + CACHE_LINE; // so that rows do not share cache sets
    p.left.span_length = args->backward ? INT8_BLOCK : PASS_DEPTH;
    p.left.spans_per_row = ceil_div(p.depth, p.left.span_length);
    p.left.values = arena_take(memory, rows * p.left.stride);
    p.left.spans = arena_take(memory, rows * p.left.spans_per_row * (int64_t)sizeof(span));
    if (args->low)
        p.low = take_left(memory, args->low->dtype, rows, last_size(args->low));
    arena one = {0};
    take_scratch(&p, &one);
    p.scratch_bytes = one.used;
    p.scratches = arena_take(memory, threads * (int64_t)one.used);
    return p;
}

static void add_blocks(plan *p, int64_t expert, int64_t place, int64_t rows, int64_t count) {
    int64_t size = count > 0 ? round_up(ceil_div(rows, count), TILE_ROWS) : 0;
    for (int64_t first = 0; first < rows; first += size)
        p->blocks[p->block_count++] = (row_block){expert, place + first, min_i64(size, rows - first)};
}

static void cut_into_blocks(plan *p) {
    const int8_matmul_args *args = p->args;
    if (!args->experts) {
        // Few panels, as in decoding, would not come out even among the threads.
        bool is_halved = p->panels % p->threads != 0 && p->panels < (int64_t)8 * p->threads;
        int64_t rows = args->out->shape[0];
        add_blocks(p, 0, 0, rows, max_i64(is_halved ? 2 : 1, ceil_div(rows, BLOCK_ROWS)));
        return;
    }
    sort_picks(p->groups, args->codes->shape[0], args->experts, args->x);
    for (int64_t expert = 0; expert < args->codes->shape[0]; expert++) {
        int64_t rows = p->groups.starts[expert + 1] - p->groups.starts[expert];
        add_blocks(p, expert, p->groups.starts[expert], rows, ceil_div(rows, BLOCK_ROWS));
    }
}

static void quantize_row(const plan *p, int64_t place, vec *values) {
    const int8_matmul_args *args = p->args;
    int64_t row = args->experts ? p->groups.rows[place] : place;
    if (args->low) {
        int64_t width = last_size(args->low);
        const lines low = {element_address(args->low, row * width), args->low->dtype, width, 1, width, NULL};
        pack_left_rows(matrix_from(p->low, row, 0), low);
    }
    if (args->backward) {
        int64_t expert = args->experts ? get_integer(args->experts, p->groups.picks[place]) : 0;
        const float *scales = element_address(args->scales, expert * p->depth);
        quantize_gradient(rows_from(p->left, place, 0), args->x, row, scales, values);
    } else {
        quantize_activation(rows_from(p->left, place, 0), args->x, row, values);
    }
}

static matrix rows_at(tensor t, int64_t row, int64_t column) {
    return t ? matrix_from((matrix){t->data, t->dtype, t->strides[0]}, row, column) : (matrix){0};
}

// From the codes of 64 × 64 weights to those of their transpose. Each is 16 × 16 squares of 4 × 4.
static void transpose_square(vec_quad *to, const vec_bits *from) {
    for (int row = 0; row < 16; row++) {
        UNROLLED for (int column = 0; column < 16; column += LANES / 4) {
            vec_parts turned = {(vec)vec_transpose_bytes(*from++)};
            UNROLLED for (int i = 0; i < LANES / 4; i++) {
                to[(column + i) * 16 + row] = turned.quads[i];
            }
        }
    }
}

static void transpose_codes(uint8_t *to, const uint8_t *from, int64_t inputs, int64_t depth) {
    for (int64_t at = 0; at < depth; at += INT8_BLOCK)
        transpose_square((vec_quad *)(to + at * INT8_BLOCK), (const vec_bits *)(from + at * inputs));
}

// Turns a tile's totals into results.
static void write_results(const plan *p, const scratch *s, float *totals, row_block tile, int64_t column) {
    const int8_matmul_args args = *p->args;
    const matrix out = rows_at(args.out, 0, column), addend = rows_at(args.addend, 0, column);
    const int64_t columns = min_i64(INT8_BLOCK, last_size(args.out) - column);
    const float *scales = (const float *)args.scales->data + tile.expert * last_size(args.scales);
    for (int64_t i = 0; i < tile.rows; i++) {
        const int64_t row = args.experts ? p->groups.picks[tile.place + i] : tile.place + i;
        vec *held = (vec *)(totals + i * INT8_BLOCK), sums[BLOCK_VECTORS], more[BLOCK_VECTORS];
        UNROLLED for (int64_t j = 0; j < BLOCK_VECTORS; j++) {
            sums[j] = args.backward ? held[j] : held[j] * vec_read(scales + column + j * LANES);
        }
        if (args.backward)
            rotate_vectors(sums);
        if (addend.data) {
            load_block(more, addend.dtype, addend.data, row * addend.stride, columns);
            UNROLLED for (int j = 0; j < BLOCK_VECTORS; j++) {
                sums[j] += more[j];
            }
        }
        if (args.low)
            store_block(RILLE_F32, held, 0, INT8_BLOCK, sums);
        else
            store_block(out.dtype, out.data, row * out.stride, columns, sums);
    }
    if (args.low) {
        const int64_t rank = args.up->shape[0];
        const matrix start = {totals, RILLE_F32, INT8_BLOCK};
        const matrix low = matrix_from(p->low, tile.place, layer_at(args.layers, column) * rank);
        multiply(matrix_from(out, tile.place, 0), start, low, s->up, tile.rows, columns, rank);
    }
}

// The codes that forward reads after those from `offset`: the next pass's, or the next task's.
static upcoming codes_after(const plan *p, int64_t offset, int64_t depth, bool is_last, int direction) {
    int64_t following = offset + depth * INT8_BLOCK - (is_last && direction < 0 ? 2 * p->depth * INT8_BLOCK : 0);
    if (following < 0 || following >= p->args->codes->count)
        following = offset;
    return (upcoming){element_address(p->args->codes, following), min_i64(PASS_DEPTH, p->depth) * INT8_BLOCK};
}

static void multiply_block(const plan *p, const scratch *s, row_block block, int64_t column, int direction) {
    const int8_matmul_args *args = p->args;
    const int64_t inputs = last_size(args->codes), matrix_start = block.expert * args->codes->shape[1] * inputs;
    const int64_t columns = min_i64(INT8_BLOCK, last_size(args->out) - column);
    if (args->up)
        pack_right_part(s->up, args->up, 0, column, columns);
    for (int64_t first = 0; first < p->depth; first += PASS_DEPTH) {
        int8_tile t = {.is_added = first > 0, .depth = min_i64(PASS_DEPTH, p->depth - first)};
        const bool is_last = first + t.depth == p->depth;
        int64_t offset = args->backward ? code_offset(inputs, first, column) : code_offset(inputs, column, first);
        t.codes = element_address(args->codes, matrix_start + offset);
        t.next = codes_after(p, matrix_start + offset, t.depth, is_last, direction);
        t.next.bytes /= ceil_div(block.rows, TILE_ROWS);
        if (args->backward) {
            transpose_codes(s->transposed, t.codes, inputs, t.depth);
            t.codes = s->transposed;
        }
        for (int64_t row = 0; row < block.rows; row += t.rows, t.next.data += t.next.bytes) {
            const row_block tile = {block.expert, block.place + row, next_tile_rows(block.rows - row)};
            t.rows = tile.rows;
            t.left = rows_from(p->left, tile.place, first);
            t.totals = s->totals + (p->depth > PASS_DEPTH ? row * INT8_BLOCK : 0);
            if (args->backward) // its codes are at hand, but its rows are many
                t.next = (upcoming){(const char *)t.left.values + t.rows * t.left.stride, t.rows * t.left.stride};
            if (is_last && !args->experts) {
                const int64_t ahead = min_i64(tile.place + TILE_ROWS, args->out->shape[0] - tile.rows);
                prefetch_rows(rows_at(args->out, ahead, column), tile.rows, columns);
                prefetch_rows(rows_at(args->addend, ahead, column), tile.rows, columns);
            }
            multiply_codes(&t);
            if (is_last)
                write_results(p, s, t.totals, tile, column);
        }
    }
}

// Call from every thread of a team.
static void run(const plan *p) {
    scratch s = take_scratch(p, &(arena){p->scratches + (size_t)omp_get_thread_num() * p->scratch_bytes, 0});
#pragma omp for schedule(dynamic, 8)
    for (int64_t place = 0; place < p->args->out->shape[0]; place++)
        quantize_row(p, place, s.row);
    // The blocks of a few rows follow each other on one panel, which is then read once.
    int64_t together = p->args->out->shape[0] <= BLOCK_ROWS && !p->args->experts ? p->block_count : 1;
    for (share_walk walk = {p->shares, p->threads, 0, 0}; take_task(&walk);) {
        row_block block = p->blocks[walk.task / (together * p->panels) + walk.task % together];
        int64_t column = walk.task / together % p->panels * INT8_BLOCK;
        multiply_block(p, &s, block, column, walk_direction(&walk));
    }
}

CPU_BODY(int8_matmul) {
    if (args->out->count == 0)
        return NULL;
    int threads = team_size(context, args->out->count * (last_size(args->x) + 16) / 16);
    arena memory = {0};
    plan_for(args, threads, &memory);
    memory = (arena){context->workspace(context, memory.used), 0};
    if (!memory.base)
        return NO_WORKSPACE;
    plan p = plan_for(args, threads, &memory);
    cut_into_blocks(&p);
    deal_shares(p.shares, threads, p.block_count * p.panels);
#pragma omp parallel num_threads(threads)
    run(&p);
    return NULL;
}
