// Cuts a product into blocks that stay in cache, and shares them among threads.
#include "kernels/cpu/shares.h"
#include "kernels/cpu/tile.h"

enum {
    DEPTH_BLOCK = 2048,      // deeper products go in passes, which carry their sums in f32
    LEFT_BYTES = 224 * 1024, // a thread's block of the left operand: under half of a small L2 cache
    LINES_PER_TASK = 64,
    WIDEN_FROM_ROWS = 24, // from here on, widening a bf16 panel once beats widening it in every tile
};

// A matrix in which the elements of each row, or else those of each column, are adjacent.
typedef struct {
    const char *data;
    rille_dtype dtype;
    int64_t stride;
    bool by_rows;
} operand;

static operand operand_of(tensor t, int64_t offset) {
    int64_t row_stride = t->strides[t->rank - 2], column_stride = t->strides[t->rank - 1];
    bool by_rows = column_stride == 1 || last_size(t) == 1;
    return (operand){element_address(t, offset), t->dtype, by_rows ? row_stride : column_stride, by_rows};
}

static lines block_of(operand m, int64_t row, int64_t rows, int64_t column, int64_t columns) {
    int64_t offset = m.by_rows ? row * m.stride + column : column * m.stride + row;
    int64_t count = m.by_rows ? rows : columns, length = m.by_rows ? columns : rows;
    return (lines){m.data + offset * dtype_size(m.dtype), m.dtype, m.stride, count, length, NULL};
}

// Call from every thread of a team.
static void pack_right(panels to, operand b, int64_t first, int64_t depth, int64_t columns) {
    int64_t count = b.by_rows ? depth : columns;
#pragma omp for
    for (int64_t line = 0; line < count; line += LINES_PER_TASK) {
        int64_t some = min_i64(LINES_PER_TASK, count - line);
        if (b.by_rows)
            pack_right_rows(panels_from(to, line, 0), block_of(b, first + line, some, 0, columns), 0);
        else
            pack_right_columns(panels_from(to, 0, line), block_of(b, first, depth, line, some), 0);
    }
}

static panels whole_panels(tensor packed, int64_t depth) {
    return (panels){packed->data, packed->dtype, words_in(packed->dtype, round_up(depth, 2)) * TILE_COLUMNS};
}

CPU_BODY(pack_matrix) {
    int64_t depth = args->b->shape[0];
#pragma omp parallel num_threads(team_size(context, args->b->count))
    pack_right(whole_panels(args->packed, depth), operand_of(args->b, 0), 0, depth, args->b->shape[1]);
    return NULL;
}

// A task is one slice of a block of rows, times one panel.
typedef struct {
    int64_t rows, columns, depth, pass_depth, block_rows, slice_rows;
    int threads;
    share *shares;
    matrix left;    // block_rows for each thread
    panels right;   // one pass, unless it came packed
    panels widened; // one for each thread, where that pays
    matrix carried; // sums between passes, unless the result is f32 and can hold them
} plan;

static int64_t block_rows_for(int64_t rows, int64_t row_bytes, int threads) {
    int64_t blocks = ceil_div(rows * row_bytes, LEFT_BYTES);
    if (blocks == 1)
        return rows;
    // Threads that have whole blocks to themselves pack each only once.
    if (rows >= round_up(blocks, threads) * 8 * TILE_ROWS)
        blocks = round_up(blocks, threads);
    return round_up(ceil_div(rows, blocks), TILE_ROWS);
}

static plan plan_for(const matmul_args *args, int threads, arena *memory) {
    plan p = {.rows = args->a->shape[1], .columns = args->b->shape[2], .depth = args->a->shape[2], .threads = threads};
    int64_t passes = max_i64(1, ceil_div(p.depth, DEPTH_BLOCK));
    p.pass_depth = max_i64(2, round_up(ceil_div(p.depth, passes), 2));

    matrix row = take_left(&(arena){0}, args->a->dtype, 1, p.pass_depth);
    p.block_rows = block_rows_for(p.rows, row.stride * dtype_size(row.dtype), threads);
    // Few panels, as in decoding, would not come out even among the threads.
    bool has_few_tasks = ceil_div(p.rows, p.block_rows) * ceil_div(p.columns, TILE_COLUMNS) < (int64_t)8 * threads;
    bool is_halved = has_few_tasks && threads > 1 && p.block_rows >= (int64_t)2 * TILE_ROWS;
    p.slice_rows = is_halved ? ceil_div(p.block_rows, 2) : p.block_rows;

    p.shares = arena_take(memory, threads * (int64_t)sizeof(share));
    p.left = take_left(memory, args->a->dtype, threads * p.block_rows, p.pass_depth);
    if (!args->packed)
        p.right = take_panels(memory, args->b->dtype, p.pass_depth, p.columns);
    if (args->b->dtype != p.left.dtype && p.slice_rows >= WIDEN_FROM_ROWS)
        p.widened = take_panels(memory, RILLE_F32, p.pass_depth, (int64_t)threads * TILE_COLUMNS);
    if (passes > 1 && args->out->dtype != RILLE_F32)
        p.carried = take_matrix(memory, RILLE_F32, p.rows, p.columns);
    return p;
}

// One stretch of the depth.
typedef struct {
    matrix out, addend;
    operand a;
    panels right;
    int64_t first, depth;
} pass;

// A block of `a` as the micro-kernel reads it. Rows that lie a whole number of pages apart would share cache sets.
static matrix left_block(const plan *p, const pass *s, int64_t row) {
    lines block = block_of(s->a, row, min_i64(p->block_rows, p->rows - row), s->first, s->depth);
    if (s->a.by_rows && block.dtype == p->left.dtype && s->depth % 2 == 0 &&
        block.stride * dtype_size(block.dtype) % 4096 != 0)
        return (matrix){(void *)block.data, block.dtype, block.stride};
    matrix own = matrix_from(p->left, omp_get_thread_num() * p->block_rows, 0);
    (s->a.by_rows ? pack_left_rows : pack_left_columns)(own, block);
    return own;
}

typedef struct {
    int64_t block, row, rows, column; // `block` is the first row of the block
    upcoming next;                    // this slice's share of the panel that probably follows
} task;

// Tasks run through the slices first, then the panels, and then the blocks.
static task task_at(const plan *p, const pass *s, const share_walk *walk) {
    int64_t panel_count = ceil_div(p->columns, TILE_COLUMNS), slices = ceil_div(p->block_rows, p->slice_rows);
    int64_t slice = walk->task % slices, panel = walk->task / slices % panel_count;
    task t = {.block = walk->task / slices / panel_count * p->block_rows, .column = panel * TILE_COLUMNS};
    t.row = t.block + slice * p->slice_rows;
    t.rows = min_i64(p->slice_rows, min_i64(t.block + p->block_rows, p->rows) - t.row);

    int64_t following = (panel + panel_count + walk_direction(walk)) % panel_count;
    t.next.bytes = words_in(s->right.dtype, s->depth) * TILE_COLUMNS * 4 / slices;
    t.next.data = (const char *)panels_from(s->right, 0, following * TILE_COLUMNS).words + slice * t.next.bytes;
    return t;
}

// Call from every thread of a team.
static void run_pass(const plan *p, const pass *s) {
    int64_t held_block = -1, padded_depth = round_up(s->depth, s->right.dtype == RILLE_BF16 ? 2 : 1);
    matrix left = {0};
    for (share_walk walk = {p->shares, p->threads, 0, 0}; take_task(&walk);) {
        const task t = task_at(p, s, &walk);
        if (t.rows <= 0)
            continue;
        left = t.block == held_block ? left : left_block(p, s, t.block);
        held_block = t.block;
        panels panel = panels_from(s->right, 0, t.column);
        if (p->widened.words) {
            panels own = panels_from(p->widened, 0, (int64_t)omp_get_thread_num() * TILE_COLUMNS);
            widen_panel(own, panel, s->depth);
            panel = own;
        }
        multiply_panel(matrix_from(s->out, t.row, t.column), matrix_from(s->addend, t.row, t.column),
                       matrix_from(left, t.row - t.block, 0), panel, t.rows,
                       min_i64(TILE_COLUMNS, p->columns - t.column), padded_depth, &t.next);
    }
}

static matrix matrix_of(tensor t, int64_t batch) {
    return t ? (matrix){element_address(t, batch * t->strides[0]), t->dtype, t->strides[1]} : (matrix){0};
}

static void run_passes(const plan *p, const matmul_args *args, int64_t batch) {
    operand a = operand_of(args->a, batch * args->a->strides[0]), b = operand_of(args->b, batch * args->b->strides[0]);
    matrix out = matrix_of(args->out, batch), addend = matrix_of(args->addend, batch);
    int64_t slices = ceil_div(p->rows, p->block_rows) * ceil_div(p->block_rows, p->slice_rows);
    for (int64_t first = 0; first == 0 || first < p->depth; first += p->pass_depth) {
        int64_t depth = min_i64(p->pass_depth, p->depth - first);
        panels right = args->packed ? panels_from(whole_panels(args->packed, p->depth), first, 0) : p->right;
        const pass s = {first + depth < p->depth && p->carried.data ? p->carried : out, addend, a, right, first, depth};
        deal_shares(p->shares, p->threads, slices * ceil_div(p->columns, TILE_COLUMNS));
#pragma omp parallel num_threads(p->threads)
        {
            if (!args->packed)
                pack_right(right, b, first, depth, p->columns);
            run_pass(p, &s);
        }
        addend = s.out;
    }
}

CPU_BODY(matmul) {
    if (args->out->count == 0)
        return NULL;
    int threads = team_size(context, args->out->count / args->out->shape[0] * (args->a->shape[2] + 8) / 8);
    arena memory = {0};
    plan_for(args, threads, &memory);
    memory = (arena){context->workspace(context, memory.used), 0};
    if (!memory.base)
        return NO_WORKSPACE;
    plan p = plan_for(args, threads, &memory);
    for (int64_t batch = 0; batch < args->out->shape[0]; batch++)
        run_passes(&p, args, batch);
    return NULL;
}
