// The delta rule's gradients, with no state kept for any token. Sums down a state are found by columns, and then sums
// across it by rows, so no sum leaves its four lanes. Forward left every slot, so only one kernel must go by trees.
#include "kernels/cuda/delta_rule.cuh"

namespace {

struct DeltaBackward {
    DeltaRule in;
    float *errors, *ddeltas, *dstates;
    float *dq, *dk, *ddecay, *dbeta;
    Floats dv;
};

__global__ void __launch_bounds__(DELTA_THREADS) find_errors(const __grid_constant__ DeltaBackward p) {
    Line<COLUMNS> column(p.in);
    const branch b = p.in.branches[column.branch_index];
    column.start_from(p.in.states, b.source);
    column.each_token<VALUE + 1>(b, false, [&](const auto &token, int64_t place) {
        float error = advance(column, token);
        if (column.writes())
            p.errors[place] = error;
    });
}

// The column is one of the state's gradient.
__global__ void __launch_bounds__(DELTA_THREADS) pass_gradient_back(const __grid_constant__ DeltaBackward p) {
    Line<COLUMNS> column(p.in);
    p.in.branches.each_of_tree(column.branch_index, true, [&](branch b) {
        column.start_from(p.dstates, b.target);
        column.each_token<DOUT + 1>(b, true, [&](const auto &token, int64_t place) {
            column.update(1, token.vectors[DOUT][column.number], token.vectors[QUERY]);
            float ddelta = column.dot(token.vectors[KEY]);
            column.update(token.alpha, -token.alpha * token.beta * ddelta, token.vectors[KEY]);
            if (column.writes())
                p.ddeltas[place] = ddelta;
        });
        column.each_stored(p.dstates, b.source, [](float element, float &stored) { stored += element; });
    });
}

// The row is one of the state, and on the way back one of its gradient.
__global__ void __launch_bounds__(DELTA_THREADS) find_key_gradients(const __grid_constant__ DeltaBackward p) {
    Line<ROWS> row(p.in);
    const branch b = p.in.branches[row.branch_index];
    row.start_from(p.in.states, b.source);
    row.each_token<VECTOR_COUNT>(b, false, [&](const auto &token, int64_t place) {
        float dk = -token.alpha * token.beta * row.dot(token.vectors[DDELTA]);
        row.update(token.alpha, token.beta * token.vectors[KEY][row.number], token.vectors[ERROR]);
        float dq = row.dot(token.vectors[DOUT]);
        if (row.writes()) {
            p.dq[place] = dq;
            p.dk[place] = dk;
        }
    });
    row.start_from(p.dstates, b.target);
    row.each_token<VECTOR_COUNT>(b, true, [&](const auto &token, int64_t place) {
        row.update(1, token.vectors[QUERY][row.number], token.vectors[DOUT]);
        float dk = token.beta * row.dot(token.vectors[ERROR]);
        row.update(token.alpha, -token.alpha * token.beta * token.vectors[KEY][row.number], token.vectors[DDELTA]);
        if (row.writes())
            p.dk[place] += dk;
    });
}

// By a warp. Leaves q · dq - v · dv in the place of the decay's gradient.
DEVICE void finish_token(const DeltaBackward &p, int64_t row, int head) {
    const Vectors &q = p.in.q, &v = p.in.v;
    const int64_t index = row * p.in.heads + head;
    float dbeta = 0, change = 0;
    for (int i = lane(); i < q.width; i += WARP)
        change = fmaf(q.values.get(q.offset(row, head) + i), p.dq[index * q.width + i], change);
    for (int64_t at = index * v.width + lane(); at < (index + 1) * v.width; at += WARP) {
        float dv = p.in.beta[index] * p.ddeltas[at];
        p.dv.set(at, dv);
        dbeta = fmaf(p.ddeltas[at], p.errors[at], dbeta);
        change = fmaf(-v.values.get(at), dv, change);
    }
    dbeta = warp_fold(dbeta, Add());
    change = warp_fold(change, Add());
    if (lane() == 0) {
        p.dbeta[index] = dbeta;
        p.ddecay[index] = change;
    }
}

// A block for each branch and head. The decay's gradient is the product of the state with its gradient, which each
// token changes by q · dq - v · dv, so it is a running sum from the branch's end.
__global__ void __launch_bounds__(THREADS) find_gate_gradients(const __grid_constant__ DeltaBackward p) {
    const int head = blockIdx.x % p.in.heads;
    const branch b = p.in.branches[blockIdx.x / p.in.heads];
    for (int64_t t = warp(); t < b.rows; t += THREADS / WARP)
        finish_token(p, b.first_row + t, head);
    const int64_t target = p.in.state_offset(b.target, head);
    double ddecay = 0;
    for (int i = threadIdx.x; b.target >= 0 && i < p.in.key_dim * p.in.value_dim; i += THREADS)
        ddecay += p.in.states[target + i] * p.dstates[target + i];
    ddecay = block_fold(ddecay, Add()); // which also waits for the tokens
    for (int64_t t = b.rows - 1; threadIdx.x == 0 && t >= 0; t--) {
        float &own = p.ddecay[(b.first_row + t) * p.in.heads + head];
        ddecay += own;
        own = float(ddecay);
    }
}

} // namespace

CUDA_BODY(delta_rule_backward) {
    DeltaRule in = {context, args->in, SLOT_delta_rule_backward};
    TRY(in.check_sizes());
    const int64_t values = args->dv->count, states = args->in.states->count;
    float *errors = static_cast<float *>(context->workspace(context, (2 * values + states) * sizeof(float)));
    if (!errors)
        return NO_WORKSPACE;
    float *ddeltas = errors + values, *dstates = ddeltas + values;
    TRY(clear(context, dstates, states * sizeof(float)));
    in.dout = in.vectors_of(args->dout);
    in.error = {Floats(errors), in.heads, 1, in.value_dim};
    in.ddelta = {Floats(ddeltas), in.heads, 1, in.value_dim};
    DeltaBackward p = {in,
                       errors,
                       ddeltas,
                       dstates,
                       elements<float>(args->dq),
                       elements<float>(args->dk),
                       elements<float>(args->ddecay),
                       elements<float>(args->dbeta),
                       args->dv};
    TRY(launch(context, find_errors, block_for_each_slice<COLUMNS, VALUE + 1>(in), p));
    TRY(launch(context, pass_gradient_back, block_for_each_slice<COLUMNS, DOUT + 1>(in), p));
    TRY(launch(context, find_key_gradients, block_for_each_slice<ROWS, VECTOR_COUNT>(in), p));
    return launch(context, find_gate_gradients, {in.branches.count() * in.heads, THREADS, FOLD_BYTES}, p);
}
