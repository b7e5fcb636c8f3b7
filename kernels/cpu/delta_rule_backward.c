// The delta rule's gradients, with no state kept for any token. A branch is gone through three times: forward for the
// errors and dq, backward with the state's gradient, and forward again for the part of dk that needs the states.
#include "kernels/cpu/delta_rule.h"

typedef struct {
    head h;
    float *errors, *dvs; // a row for each token of a branch
    float *dout, *delta, *matches;
} scratch;

static scratch take_scratch(arena *from, const delta_inputs *in, int64_t rows) {
    scratch s = {.h = take_head(from, in)};
    int64_t row_bytes = s.h.values * (int64_t)sizeof(float);
    s.errors = arena_take(from, rows * row_bytes);
    s.dvs = arena_take(from, rows * row_bytes);
    s.dout = arena_take(from, row_bytes);
    s.delta = arena_take(from, row_bytes);
    s.matches = arena_take(from, s.h.keys * (int64_t)sizeof(float));
    return s;
}

// Of a padded row with row number `index` of a tensor.
static float dot_with_row(const float *row, tensor t, int64_t index) {
    vec sum = vec_of(0);
    for (int64_t i = 0; i < last_size(t); i += LANES)
        sum = vec_fma(vec_read(row + i), vec_load(t, index * last_size(t) + i, last_size(t) - i), sum);
    return vec_sum(sum);
}

static float dot(const float *a, const float *b, int64_t count) {
    vec sum = vec_of(0);
    for (int64_t i = 0; i < count; i += LANES)
        sum = vec_fma(vec_read(a + i), vec_read(b + i), sum);
    return vec_sum(sum);
}

static void find_errors(const delta_rule_backward_args *args, const scratch *s, branch b) {
    const head *h = &s->h;
    load_state(h, b.source);
    for (int64_t t = 0; t < b.rows; t++) {
        int64_t index = token_index(h, b.first_row + t);
        gates g = load_token(h, b.first_row + t);
        find_error(h, b.first_row + t, g.alpha, s->errors + t * h->values);
        scale_values(h, s->delta, s->errors + t * h->values, g.beta);
        load_row(s->dout, args->dout, index * last_size(args->dout));
        sweep(
            h, UPDATE | MATCH,
            (sweep_terms){.scale = g.alpha, .key = h->k, .value = s->delta, .pattern = s->dout, .matches = s->matches});
        store_row(args->dq, index, s->matches);
    }
}

// The head's state is the gradient here. The decay's gradient is the product of that with the real state, which each
// token changes by q · dq - v · dv, so it is a running sum from `ddecay` at the branch's end.
static void pass_gradient_back(const delta_rule_backward_args *args, const scratch *s, branch b, double ddecay) {
    const head *h = &s->h;
    for (int64_t t = b.rows - 1; t >= 0; t--) {
        int64_t index = token_index(h, b.first_row + t);
        gates g = load_token(h, b.first_row + t);
        float *error = s->errors + t * h->values, *dv = s->dvs + t * h->values;
        scale_values(h, s->delta, error, g.beta);
        load_row(s->dout, args->dout, index * last_size(args->dout));
        sweep(h, UPDATE | RECALL | MATCH, (sweep_terms){1, h->q, s->dout, h->k, s->delta, dv, s->matches});
        store_row(args->dk, index, s->matches);
        set(args->dbeta, index, dot(dv, error, h->values));
        scale_values(h, dv, dv, g.beta);
        store_row(args->dv, index, dv);
        ddecay += (double)dot_with_row(h->q, args->dq, index) - dot_with_row(dv, h->in->v, index);
        set(args->ddecay, index, ddecay);
        scale_values(h, s->delta, dv, -g.alpha);
        sweep(h, UPDATE, (sweep_terms){.scale = g.alpha, .key = h->k, .value = s->delta});
    }
}

// dk -= (the decayed state before the token) · dv, which is the state after it less k · deltaᵀ.
static void finish_keys(const delta_rule_backward_args *args, const scratch *s, branch b) {
    const head *h = &s->h;
    load_state(h, b.source);
    for (int64_t t = 0; t < b.rows; t++) {
        gates g = load_token(h, b.first_row + t);
        const float *dv = s->dvs + t * h->values;
        scale_values(h, s->delta, s->errors + t * h->values, g.beta);
        sweep(h, UPDATE | MATCH,
              (sweep_terms){.scale = g.alpha, .key = h->k, .value = s->delta, .pattern = dv, .matches = s->matches});
        float own = dot(s->delta, dv, h->values);
        int64_t keys = last_size(args->dk), first = token_index(h, b.first_row + t) * keys;
        for (int64_t i = 0; i < keys; i += LANES) {
            vec earlier = vec_read(s->matches + i) - vec_read(h->k + i) * own;
            vec_store(args->dk, first + i, keys - i, vec_load(args->dk, first + i, keys - i) - earlier);
        }
    }
}

// `dslots` has the gradient of each head's state in each slot, padded as in scratch.
static void branch_backward(const delta_rule_backward_args *args, const scratch *s, branch b, float *dslots) {
    const head *h = &s->h;
    int64_t size = h->keys * h->values;
    double ddecay = 0;
    find_errors(args, s, b);
    if (b.target < 0) {
        load_state(h, -1);
    } else {
        const float *dtarget = dslots + token_index(h, b.target) * size;
        for (int64_t at = 0; at < size; at += h->values)
            ddecay += dot(h->state + at, dtarget + at, h->values);
        memcpy(h->state, dtarget, (size_t)size * sizeof *dtarget);
    }
    pass_gradient_back(args, s, b, ddecay);
    for (int64_t i = 0; b.source >= 0 && i < size; i += LANES) {
        float *dsource = dslots + token_index(h, b.source) * size + i;
        vec_write(dsource, vec_read(dsource) + vec_read(h->state + i));
    }
    finish_keys(args, s, b);
}

// A thread takes a whole head, since trees may start from one slot.
CPU_BODY(delta_rule_backward) {
    const delta_inputs *in = &args->in;
    int threads = team_size(context, in->v->count * last_size(in->k));
    int64_t heads = in->v->shape[1], rows = longest_branch(in->branches);
    arena one = {0};
    head sizes = take_scratch(&one, in, rows).h;
    size_t slot_bytes = (size_t)(in->states->shape[0] * heads * sizes.keys * sizes.values) * sizeof(float);
    char *memory = context->workspace(context, (size_t)threads * one.used + slot_bytes);
    if (!memory)
        return NO_WORKSPACE;
    float *dslots = memset(memory + (size_t)threads * one.used, 0, slot_bytes);
#pragma omp parallel num_threads(threads)
    {
        scratch s = take_scratch(&(arena){memory + (size_t)omp_get_thread_num() * one.used, 0}, in, rows);
#pragma omp for schedule(dynamic) nowait
        for (int64_t number = 0; number < heads; number++) {
            s.h.number = number;
            for (int64_t i = in->branches->shape[0] - 1; i >= 0; i--)
                branch_backward(args, &s, branch_at(in->branches, i), dslots);
        }
    }
    return NULL;
}
