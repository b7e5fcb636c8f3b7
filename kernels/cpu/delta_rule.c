// Every token goes through the same arithmetic on an f32 state, so its bits do not depend on where branches end.
#include "kernels/cpu/delta_rule.h"

typedef struct {
    head h;
    float *delta, *out;
} scratch;

static scratch take_scratch(arena *from, const delta_inputs *in) {
    scratch s = {.h = take_head(from, in)};
    s.delta = arena_take(from, s.h.values * (int64_t)sizeof(float));
    s.out = arena_take(from, s.h.values * (int64_t)sizeof(float));
    return s;
}

static void store_state(const head *h, int64_t slot) {
    int64_t values = last_size(h->in->v);
    float *stored = stored_state(h, slot);
    for (int64_t i = 0; i < last_size(h->in->k); i++)
        memcpy(stored + i * values, h->state + i * h->values, (size_t)values * sizeof *stored);
}

static void run_branch(const delta_rule_args *args, const scratch *s, branch b) {
    const head *h = &s->h;
    load_state(h, b.source);
    for (int64_t row = b.first_row; row < b.first_row + b.rows; row++) {
        gates g = load_token(h, row);
        find_error(h, row, g.alpha, s->delta);
        scale_values(h, s->delta, s->delta, g.beta);
        sweep(h, UPDATE | RECALL,
              (sweep_terms){.scale = g.alpha, .key = h->k, .value = s->delta, .probe = h->q, .recalled = s->out});
        store_row(args->out, token_index(h, row), s->out);
    }
    if (b.target >= 0)
        store_state(h, b.target);
}

CPU_BODY(delta_rule) {
    const delta_inputs *in = &args->in;
    int threads = team_size(context, in->v->count * last_size(in->k));
    int64_t heads = in->v->shape[1];
    arena one = {0};
    take_scratch(&one, in);
    char *memory = context->workspace(context, (size_t)threads * one.used);
    if (!memory)
        return NO_WORKSPACE;
#pragma omp parallel num_threads(threads)
    {
        scratch s = take_scratch(&(arena){memory + (size_t)omp_get_thread_num() * one.used, 0}, in);
#pragma omp for schedule(dynamic) nowait
        for (int64_t task = 0; task < in->branches->shape[0] * heads; task++) {
            s.h.number = task % heads;
            for (int64_t i = task / heads, end = tree_end(in->branches, i); i < end; i++)
                run_branch(args, &s, branch_at(in->branches, i));
        }
    }
    return NULL;
}
