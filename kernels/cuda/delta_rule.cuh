// What the delta rule's kernels share. The columns of a state never meet, so each stays in the registers of four lanes
// while the tokens pass by in shared memory. Once the errors are known the same holds for its rows, which backward
// uses.
#pragma once

#include "kernels/cuda/branches.cuh"
#include "kernels/cuda/folds.cuh"

// A line is a column or a row. Shorter ones, and the vectors that they meet, are padded with zeros.
constexpr int LINE_LENGTH = 128, LINE_LANES = 4, BLOCK_LINES = 32, DELTA_THREADS = BLOCK_LINES * LINE_LANES;

// A tensor [N, H or G, width], in which `group` heads of H share each vector.
struct Vectors {
    Floats values = tensor();
    int heads = 0, group = 1, width = 0;

    DEVICE int64_t offset(int64_t row, int head) const {
        return (row * heads + head / group) * width;
    }
};

// A token's vectors. Each kernel takes the first few. ERROR is v - kᵀ S, and DDELTA the gradient of beta times that.
enum { KEY, VALUE, QUERY, DOUT, ERROR, DDELTA, VECTOR_COUNT };

struct DeltaRule {
    Branches branches;
    float *states;
    const float *decay, *beta;
    int heads, key_dim, value_dim;
    Vectors k, v, q, dout, error, ddelta; // the last three in backward only

    DeltaRule(rille_context *context, const delta_inputs &in, int slot)
        : branches{*in.branches, in.v->shape[0], in.states->shape[0], {context, slot}},
          states(elements<float>(in.states)), decay(elements<float>(in.decay)), beta(elements<float>(in.beta)),
          heads(int(in.v->shape[1])), key_dim(int(last_size(in.k))), value_dim(int(last_size(in.v))) {
        k = vectors_of(in.k);
        v = vectors_of(in.v);
        q = vectors_of(in.q);
    }

    Vectors vectors_of(tensor t) const {
        return {t, int(t->shape[1]), int(heads / max_i64(1, t->shape[1])), int(last_size(t))};
    }

    const char *check_sizes() const {
        bool fits = key_dim <= LINE_LENGTH && value_dim <= LINE_LENGTH;
        return fits ? nullptr : "on a GPU, a head's keys and values can be at most 128 wide";
    }

    DEVICE int64_t state_offset(int64_t slot, int head) const {
        return (slot * heads + head) * key_dim * value_dim;
    }
};

template <int COUNT> struct alignas(16) Token {
    float vectors[COUNT][LINE_LENGTH];
    float alpha, beta;
};

// How many tokens are fetched together: each thread brings one pack of each vector.
constexpr int TOKEN_PACKS = LINE_LENGTH / PACK, CHUNK = DELTA_THREADS / TOKEN_PACKS;

template <int COUNT> DEVICE void fetch_token(const DeltaRule &p, Token<COUNT> &token, int64_t row, int head) {
    const int at = threadIdx.x % TOKEN_PACKS * PACK;
    const Vectors *sources[VECTOR_COUNT] = {&p.k, &p.v, &p.q, &p.dout, &p.error, &p.ddelta};
    UNROLL
    for (int i = 0; i < COUNT; i++) {
        const Vectors &from = *sources[i];
        float values[PACK];
        from.values.read(values, from.offset(row, head) + at, from.width - at);
        store<true>(&token.vectors[i][at], PACK, values);
    }
    if (at == 0) {
        token.alpha = expf(p.decay[row * p.heads + head]);
        token.beta = p.beta[row * p.heads + head];
    }
}

enum Direction { COLUMNS, ROWS };

// A block for each branch, head and BLOCK_LINES lines.
template <Direction LINES, int COUNT> Geometry block_for_each_slice(const DeltaRule &p) {
    int64_t slices = ceil_div(LINES == COLUMNS ? p.value_dim : p.key_dim, BLOCK_LINES);
    return {p.branches.count() * p.heads * slices, DELTA_THREADS, CHUNK * sizeof(Token<COUNT>)};
}

// A lane's part of one line of a head's state, or of its gradient.
template <Direction LINES> struct Line {
    static constexpr int RUN = 4, OWN = LINE_LENGTH / LINE_LANES;
    const DeltaRule &p;
    int branch_index, head, number;
    float own[OWN];

    DEVICE Line(const DeltaRule &p) : p(p) {
        const unsigned slices = unsigned(ceil_div(count(), BLOCK_LINES));
        number = blockIdx.x % slices * BLOCK_LINES + threadIdx.x / LINE_LANES;
        head = blockIdx.x / slices % p.heads;
        branch_index = blockIdx.x / slices / p.heads;
    }

    DEVICE int count() const {
        return LINES == COLUMNS ? p.value_dim : p.key_dim;
    }
    // The lanes take runs in turn, so that they read different banks.
    static DEVICE int position(int i) {
        return (i / RUN * LINE_LANES + threadIdx.x % LINE_LANES) * RUN + i % RUN;
    }

    // Calls visit(own element, stored element), unless the slot is -1.
    template <class Visit> DEVICE void each_stored(float *states, int slot, Visit visit) {
        if (slot < 0 || number >= count())
            return;
        float *line = states + p.state_offset(slot, head) + (LINES == COLUMNS ? number : number * p.value_dim);
        UNROLL
        for (int i = 0; i < OWN; i++) {
            if (position(i) < (LINES == COLUMNS ? p.key_dim : p.value_dim))
                visit(own[i], line[LINES == COLUMNS ? position(i) * p.value_dim : position(i)]);
        }
    }

    DEVICE void start_from(float *states, int slot) {
        UNROLL
        for (float &element : own)
            element = 0;
        each_stored(states, slot, [](float &element, float stored) { element = stored; });
    }

    DEVICE float dot(const float *vector) const {
        float sums[RUN] = {};
        UNROLL
        for (int i = 0; i < OWN; i++)
            sums[i % RUN] = fmaf(own[i], vector[position(i)], sums[i % RUN]);
        return warp_fold<LINE_LANES>((sums[0] + sums[1]) + (sums[2] + sums[3]), Add());
    }

    // line = scale · line + factor · vector
    DEVICE void update(float scale, float factor, const float *vector) {
        UNROLL
        for (int i = 0; i < OWN; i++)
            own[i] = fmaf(factor, vector[position(i)], scale * own[i]);
    }

    // Whether this lane writes the line's results.
    DEVICE bool writes() const {
        return threadIdx.x % LINE_LANES == 0 && number < count();
    }

    // Calls visit(token, the line's place in a result of [N, H, lines]) for each row of the branch. The whole block
    // does this together.
    template <int COUNT, class Visit> DEVICE void each_token(branch b, bool is_reversed, Visit visit) const {
        Token<COUNT> *tokens = shared_memory<Token<COUNT>>();
        auto row = [&](int t) { return int64_t(b.first_row) + (is_reversed ? b.rows - 1 - t : t); };
        const int fetched = threadIdx.x / TOKEN_PACKS;
        const bool warp_has_lines = number - lane() / LINE_LANES < count();
        for (int first = 0; first < b.rows; first += CHUNK) {
            __syncthreads(); // the last chunk is free
            if (first + fetched < b.rows)
                fetch_token(p, tokens[fetched], row(first + fetched), head);
            __syncthreads();
            for (int t = first; warp_has_lines && t < min(b.rows, first + CHUNK); t++)
                visit(tokens[t - first], (row(t) * p.heads + head) * count() + number);
        }
    }
};

// Takes a column past a token, and returns its error.
template <int COUNT> DEVICE float advance(Line<COLUMNS> &column, const Token<COUNT> &token) {
    float error = fmaf(-token.alpha, column.dot(token.vectors[KEY]), token.vectors[VALUE][column.number]);
    column.update(token.alpha, token.beta * error, token.vectors[KEY]);
    return error;
}
