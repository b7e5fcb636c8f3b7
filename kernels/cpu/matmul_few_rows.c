// A product of few rows and a weight [outputs, inputs], as in decoding. It computes outᵀ = bᵀ · aᵀ, so that the weight
// is the left operand, which the micro-kernel reads as it is stored. Each sum has the same terms in the same order.
#include "kernels/cpu/matmul.h"

enum {
    TASK_OUTPUTS = 48,  // whole tiles, and whole vectors
    DEPTH_BLOCK = 2048, // its panel of the rows stays in the second-level cache
};

typedef struct {
    const matmul_args *args;
    int64_t rows, depth, outputs, rank, low_width;
    int threads;
    share *shares;
    panels a, low; // transposed
    char *scratches;
    size_t scratch_bytes;
} plan;

typedef struct {
    matrix sums; // [TASK_OUTPUTS][rows]
    matrix left;
} scratch;

static scratch take_scratch(const plan *p, arena *from) {
    scratch s = {.sums = take_matrix(from, RILLE_F32, TASK_OUTPUTS, p->rows)};
    s.left = take_left(from, p->args->a->dtype, TASK_OUTPUTS, min_i64(DEPTH_BLOCK, max_i64(p->depth, p->rank)));
    return s;
}

static plan plan_for(const matmul_args *args, int threads, arena *memory) {
    plan p = {args, args->a->shape[1], last_size(args->a), last_size(args->b),
              .rank = args->up ? args->up->shape[1] : 0};
    p.low_width = args->low ? last_size(args->low) : 0;
    p.threads = threads;
    p.shares = arena_take(memory, p.threads * (int64_t)sizeof(share));
    p.a = take_panels(memory, args->a->dtype, p.depth, p.rows);
    p.low = take_panels(memory, args->a->dtype, p.low_width, p.rows);
    arena one = {0};
    take_scratch(&p, &one);
    p.scratch_bytes = one.used;
    p.scratches = arena_take(memory, p.threads * (int64_t)one.used);
    return p;
}

static operand transposed(operand m) {
    m.by_rows = !m.by_rows;
    return m;
}

// Call from every thread of a team.
static void pack_rows(const plan *p, int64_t batch) {
    const operand a = transposed(operand_of(p->args->a, batch)), low = transposed(operand_of(p->args->low, batch));
#pragma omp for
    for (int64_t row = 0; row < p->rows; row += LANES) {
        const int64_t rows = min_i64(LANES, p->rows - row);
        pack_right(panels_from(p->a, 0, row), operand_from(a, 0, row), p->depth, rows);
        if (p->rank > 0)
            pack_right(panels_from(p->low, 0, row), operand_from(low, 0, row), p->low_width, rows);
    }
}

static void load_sums(matrix sums, matrix addend, int64_t rows, int64_t outputs) {
    if (addend.data)
        pack_left_columns(sums, (lines){addend.data, addend.dtype, addend.stride, rows, outputs, NULL});
    else
        memset(sums.data, 0, (size_t)(outputs * sums.stride) * sizeof(float));
}

static void store_sums(matrix out, matrix sums, int64_t rows, int64_t outputs) {
    for (int64_t row = 0; row < rows; row += LANES) {
        for (int64_t first = 0; first < outputs; first += LANES) {
            vec block[LANES];
            UNROLLED for (int64_t i = 0; i < LANES; i++) {
                block[i] = vec_read((const float *)sums.data + min_i64(first + i, outputs - 1) * sums.stride + row);
            }
            vec_transpose(block);
            for (int64_t i = 0; i < min_i64(LANES, rows - row); i++)
                vec_write_some(out.dtype, out.data, (row + i) * out.stride + first, outputs - first, block[i]);
        }
    }
}

// sums += weight · right, while fetching `next`.
static void add_product(const plan *p, const scratch *s, operand weight, panels right, int64_t outputs, int64_t depth,
                        upcoming next) {
    next.bytes /= max_i64(1, ceil_div(depth, DEPTH_BLOCK) * ceil_div(p->rows, TILE_COLUMNS));
    for (int64_t first = 0; first < depth; first += DEPTH_BLOCK) {
        const int64_t some = min_i64(DEPTH_BLOCK, depth - first);
        const matrix left = left_block(s->left, operand_from(weight, 0, first), outputs, some);
        for (int64_t row = 0; row < p->rows; row += TILE_COLUMNS, next.data += next.bytes) {
            const matrix sums = matrix_from(s->sums, 0, row);
            const int64_t width = round_up(min_i64(TILE_COLUMNS, p->rows - row), LANES);
            multiply_panel(sums, sums, left, panels_from(right, first, row), outputs, width, some, &next);
        }
    }
}

static void add_lora(const plan *p, scratch s, operand up, int64_t first, int64_t outputs) {
    for (int64_t end = first + outputs, some = 0; first < end; first += some) {
        const panels low = panels_from(p->low, layer_at(p->args->layers, first) * p->rank, 0);
        some = left_in_layer(p->args->layers, first, end - first);
        add_product(p, &s, operand_from(up, first, 0), low, some, p->rank, (upcoming){up.data, 0});
        s.sums = matrix_from(s.sums, some, 0);
    }
}

// Call from every thread of a team.
static void run(const plan *p, int64_t batch) {
    const matmul_args *args = p->args;
    const scratch s = take_scratch(p, &(arena){p->scratches + (size_t)omp_get_thread_num() * p->scratch_bytes, 0});
    const operand weight = transposed(operand_of(args->b, batch)), up = transposed(operand_of(args->up, batch));
    pack_rows(p, batch);
    for (share_walk walk = {p->shares, p->threads, 0, 0}; take_task(&walk);) {
        const int64_t first = walk.task * TASK_OUTPUTS, outputs = min_i64(TASK_OUTPUTS, p->outputs - first);
        const bool is_one_sweep = p->depth <= DEPTH_BLOCK && p->rows <= TILE_COLUMNS;
        const int64_t following =
            first + (is_one_sweep ? (int64_t)2 * TILE_ROWS : (int64_t)walk_direction(&walk) * TASK_OUTPUTS);
        upcoming next = {weight.data, 0};
        if (following >= 0 && following + TASK_OUTPUTS <= p->outputs)
            next =
                (upcoming){operand_from(weight, following, 0).data, TASK_OUTPUTS * p->depth * dtype_size(weight.dtype)};
        load_sums(s.sums, matrix_of(args->addend, batch, first), p->rows, outputs);
        if (p->rank > 0)
            add_lora(p, s, up, first, outputs);
        add_product(p, &s, operand_from(weight, first, 0), p->a, outputs, p->depth, next);
        store_sums(matrix_of(args->out, batch, first), s.sums, p->rows, outputs);
    }
}

const char *multiply_few_rows(rille_context *context, const matmul_args *args, int threads) {
    arena memory = {0};
    plan_for(args, threads, &memory);
    memory = (arena){context->workspace(context, memory.used), 0};
    if (!memory.base)
        return NO_WORKSPACE;
    const plan p = plan_for(args, threads, &memory);
    for (int64_t batch = 0; batch < args->out->shape[0]; batch++) {
        deal_shares(p.shares, p.threads, ceil_div(p.outputs, TASK_OUTPUTS));
#pragma omp parallel num_threads(p.threads)
        run(&p, batch);
    }
    return NULL;
}
