// Backward keeps the state before every token of a branch, which the other bodies do without.
#include "kernels/branches.h"
#include "kernels/reference/reference.h"

// One head of one row.
typedef struct {
    const delta_inputs *in;
    int64_t keys, values, index, key_offset;
    double alpha, beta;
} token;

static token token_at(const delta_inputs *in, int64_t row, int64_t head) {
    int64_t index = row * in->v->shape[1] + head;
    return (token){in,
                   last_size(in->k),
                   last_size(in->v),
                   index,
                   delta_key_offset(in, row, head),
                   exp(get(in->decay, index)),
                   get(in->beta, index)};
}

static int64_t state_size(const delta_inputs *in) {
    return last_size(in->k) * last_size(in->v);
}

static int64_t state_offset(const delta_inputs *in, int64_t slot, int64_t head) {
    return (slot * in->v->shape[1] + head) * state_size(in);
}

static void load_state(const delta_inputs *in, double *state, int64_t slot, int64_t head) {
    for (int64_t i = 0; i < state_size(in); i++)
        state[i] = slot < 0 ? 0 : get(in->states, state_offset(in, slot, head) + i);
}

// Element j of (the token's query or key)ᵀ · state.
static double recalled(token t, tensor probe, const double *state, int64_t j) {
    double sum = 0;
    for (int64_t i = 0; i < t.keys; i++)
        sum += get(probe, t.key_offset + i) * state[i * t.values + j];
    return sum;
}

static double error(token t, const double *before, int64_t j) {
    return get(t.in->v, t.index * t.values + j) - t.alpha * recalled(t, t.in->k, before, j);
}

static void advance(token t, double *after, const double *before) {
    for (int64_t j = 0; j < t.values; j++) {
        double delta = t.beta * error(t, before, j);
        for (int64_t i = 0; i < t.keys; i++)
            after[i * t.values + j] = t.alpha * before[i * t.values + j] + get(t.in->k, t.key_offset + i) * delta;
    }
}

REFERENCE(delta_rule) {
    const delta_inputs *in = &args->in;
    double *state = context->workspace(context, (size_t)state_size(in) * sizeof *state);
    if (!state)
        return NO_WORKSPACE;
    for (int64_t number = 0; number < in->branches->shape[0]; number++) {
        branch b = branch_at(in->branches, number);
        for (int64_t head = 0; head < in->v->shape[1]; head++) {
            load_state(in, state, b.source, head);
            for (int64_t row = b.first_row; row < b.first_row + b.rows; row++) {
                token t = token_at(in, row, head);
                advance(t, state, state);
                for (int64_t j = 0; j < t.values; j++)
                    set(args->out, t.index * t.values + j, recalled(t, in->q, state, j));
            }
            for (int64_t i = 0; b.target >= 0 && i < state_size(in); i++)
                set(in->states, state_offset(in, b.target, head) + i, state[i]);
        }
    }
    return NULL;
}

// Turns the gradient of the state after a token into that of the state before it. `sums` has room for dq and dk.
static void token_backward(const delta_rule_backward_args *args, token t, const double *before, const double *after,
                           double *dstate, double *sums) {
    double *dq = sums, *dk = sums + t.keys, ddecay = 0, dbeta = 0;
    memset(sums, 0, (size_t)(2 * t.keys) * sizeof *sums);
    for (int64_t j = 0; j < t.values; j++) {
        double dout = get(args->dout, t.index * t.values + j), miss = error(t, before, j);
        for (int64_t i = 0; i < t.keys; i++) {
            dq[i] += after[i * t.values + j] * dout;
            dstate[i * t.values + j] += get(t.in->q, t.key_offset + i) * dout;
        }
        double ddelta = recalled(t, t.in->k, dstate, j), dv = t.beta * ddelta;
        set(args->dv, t.index * t.values + j, dv);
        dbeta += ddelta * miss;
        for (int64_t i = 0, at = j; i < t.keys; i++, at += t.values) {
            dk[i] += dstate[at] * t.beta * miss - t.alpha * before[at] * dv;
            dstate[at] = t.alpha * (dstate[at] - get(t.in->k, t.key_offset + i) * dv);
            ddecay += dstate[at] * before[at];
        }
    }
    for (int64_t i = 0; i < t.keys; i++) {
        set(args->dq, t.index * t.keys + i, dq[i]);
        set(args->dk, t.index * t.keys + i, dk[i]);
    }
    set(args->ddecay, t.index, ddecay);
    set(args->dbeta, t.index, dbeta);
}

REFERENCE(delta_rule_backward) {
    const delta_inputs *in = &args->in;
    int64_t size = state_size(in), count = in->states->count + (longest_branch(in->branches) + 2) * size;
    double *dslots = context->workspace(context, (size_t)(count + 2 * last_size(in->k)) * sizeof *dslots);
    if (!dslots)
        return NO_WORKSPACE;
    memset(dslots, 0, (size_t)in->states->count * sizeof *dslots);
    double *dstate = dslots + in->states->count, *states = dstate + size;
    for (int64_t number = in->branches->shape[0] - 1; number >= 0; number--) {
        branch b = branch_at(in->branches, number);
        for (int64_t head = 0; head < in->v->shape[1]; head++) {
            load_state(in, states, b.source, head);
            for (int64_t t = 0; t < b.rows; t++)
                advance(token_at(in, b.first_row + t, head), states + (t + 1) * size, states + t * size);
            for (int64_t i = 0; i < size; i++)
                dstate[i] = b.target < 0 ? 0 : dslots[state_offset(in, b.target, head) + i];
            for (int64_t t = b.rows - 1; t >= 0; t--)
                token_backward(args, token_at(in, b.first_row + t, head), states + t * size, states + (t + 1) * size,
                               dstate, dslots + count);
            for (int64_t i = 0; b.source >= 0 && i < size; i++)
                dslots[state_offset(in, b.source, head) + i] += dstate[i];
        }
    }
    return NULL;
}
