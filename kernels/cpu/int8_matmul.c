// A product with an int8 matrix: quantizes the rows of x, and then shares out blocks of rows times 64 columns.
#include "kernels/cpu/groups.h"
#include "kernels/cpu/int8.h"
#include "kernels/cpu/shares.h"

enum {
    BLOCK_ROWS = 24 * TILE_ROWS,
    PASS_DEPTH = 1024, // its codes stay in the second-level cache
};

// Rows that meet the same matrix. With experts, a place is a pick's in their sorted order.
typedef struct {
    int64_t expert, place, rows;
} row_block;

typedef struct {
    vec *row;            // before it is rounded
    float *totals;       // [BLOCK_ROWS][64]
    uint8_t *transposed; // one pass of the codes, for backward
    matrix low;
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
    char *scratches;
    size_t scratch_bytes;
} plan;

static scratch take_scratch(const plan *p, arena *from) {
    scratch s = {.row = arena_take(from, p->depth * (int64_t)sizeof(float))};
    s.totals = arena_take(from, (int64_t)sizeof(float) * BLOCK_ROWS * INT8_BLOCK);
    s.transposed = arena_take(from, p->args->backward ? PASS_DEPTH * INT8_BLOCK : 0);
    if (p->args->low) {
        s.low = take_left(from, p->args->low->dtype, BLOCK_ROWS, last_size(p->args->low));
        s.up = take_panels(from, p->args->low->dtype, last_size(p->args->low), INT8_BLOCK);
    }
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

ALWAYS_INLINE span quantize_span(uint8_t *to, const vec *values, int64_t count, float peak) {
    float factor = code_factor(peak);
    vec sums = vec_of(0);
    for (int64_t first = 0; first < count; first += INT8_BLOCK)
        sums += round_block(to + first, values + first / LANES, factor, 0);
    span made = {peak / INT8_LIMIT, 0};
#ifndef BYTE_DOT_REMOVES_BIAS
    made.start = isnan(peak) ? 0 : -INT8_BIAS * (int32_t)vec_sum(sums);
#endif
    return made;
}

static void quantize_row(const plan *p, int64_t place, vec *values) {
    const int8_matmul_args *args = p->args;
    int64_t row = args->experts ? p->groups.rows[place] : place;
    uint8_t *to = p->left.values + place * p->left.stride;
    span *spans = p->left.spans + place * p->left.spans_per_row;
    if (!args->backward) {
        load_rotated(values, args->x, row);
        float peak = peak_of(values, p->depth, true);
        for (int64_t first = 0; first < p->depth; first += PASS_DEPTH)
            *spans++ = quantize_span(to + first, values + first / LANES, min_i64(PASS_DEPTH, p->depth - first), peak);
        return;
    }
    // The weight's scales lie along the depth, so they go into x.
    int64_t expert = args->experts ? get_integer(args->experts, p->groups.picks[place]) : 0;
    const float *scales = element_address(args->scales, expert * p->depth);
    for (int64_t first = 0; first < p->depth; first += INT8_BLOCK) {
        vec block[BLOCK_VECTORS];
        load_block(block, args->x, row, first);
        UNROLLED for (int64_t i = 0; i < BLOCK_VECTORS; i++) {
            block[i] *= vec_read(scales + first + i * LANES);
        }
        *spans++ = quantize_span(to + first, block, INT8_BLOCK, peak_of(block, INT8_BLOCK, true));
    }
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

static void add_products(const plan *p, const scratch *s, row_block block, int64_t column, int direction) {
    tensor codes = p->args->codes;
    const uint8_t *matrix_start = element_address(codes, block.expert * codes->shape[1] * codes->shape[2]);
    quantized_rows left = p->left;
    left.values += block.place * left.stride;
    left.spans += block.place * left.spans_per_row;
    memset(s->totals, 0, (size_t)block.rows * INT8_BLOCK * sizeof(float));
    for (int64_t first = 0; first < p->depth; first += PASS_DEPTH) {
        int64_t depth = min_i64(PASS_DEPTH, p->depth - first);
        if (p->args->backward) {
            for (int64_t at = 0; at < depth; at += INT8_BLOCK)
                transpose_square((vec_quad *)(s->transposed + at * INT8_BLOCK),
                                 (const vec_bits *)(matrix_start + code_offset(codes->shape[2], first + at, column)));
            multiply_codes(s->totals, left, block.rows, first, depth, s->transposed, (upcoming){(char *)s->totals, 0});
            continue;
        }
        int64_t offset = code_offset(p->depth, column, first), rest = p->depth - first - depth;
        int64_t following =
            rest > 0 ? offset + depth * INT8_BLOCK : (column + (int64_t)direction * INT8_BLOCK) * p->depth;
        following = following >= 0 && following < codes->shape[1] * p->depth ? following : 0;
        upcoming next = {(const char *)matrix_start + following,
                         min_i64(PASS_DEPTH, rest > 0 ? rest : p->depth) * INT8_BLOCK};
        multiply_codes(s->totals, left, block.rows, first, depth, matrix_start + offset, next);
    }
}

static void write_results(const plan *p, const scratch *s, row_block block, int64_t column) {
    const int8_matmul_args *args = p->args;
    for (int64_t i = 0; i < block.rows; i++) {
        int64_t row = args->experts ? p->groups.picks[block.place + i] : block.place + i;
        vec sums[BLOCK_VECTORS], addend[BLOCK_VECTORS];
        memcpy(sums, s->totals + i * INT8_BLOCK, sizeof sums);
        if (args->backward) {
            rotate_vectors(sums);
        } else {
            const float *scales = element_address(args->scales, block.expert * last_size(args->scales) + column);
            UNROLLED for (int64_t j = 0; j < BLOCK_VECTORS; j++) {
                sums[j] *= vec_read(scales + j * LANES);
            }
        }
        if (args->addend) {
            load_block(addend, args->addend, row, column);
            UNROLLED for (int j = 0; j < BLOCK_VECTORS; j++) {
                sums[j] += addend[j];
            }
        }
        if (args->low)
            memcpy(s->totals + i * INT8_BLOCK, sums, sizeof sums);
        else
            store_block(args->out, row, column, sums);
    }
    if (args->low) {
        tensor low = args->low, out = args->out;
        int64_t rank = last_size(low), columns = min_i64(INT8_BLOCK, last_size(out) - column);
        pack_left_rows(s->low,
                       (lines){element_address(low, block.place * rank), low->dtype, rank, block.rows, rank, NULL});
        pack_right_part(s->up, args->up, 0, column, columns);
        matrix to = {element_address(out, block.place * out->strides[0] + column), out->dtype, out->strides[0]};
        multiply(to, (matrix){s->totals, RILLE_F32, INT8_BLOCK}, s->low, s->up, block.rows, columns, rank);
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
        add_products(p, &s, block, column, walk_direction(&walk));
        write_results(p, &s, block, column);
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
