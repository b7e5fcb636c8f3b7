// A thread takes a block of channels through every branch, so all sums have a fixed order.
#include "kernels/branches.h"
#include "kernels/cpu/cpu.h"

enum { BLOCK = 256 };

// Some channels, with their weights as [taps, BLOCK].
typedef struct {
    const conv_inputs *in;
    int64_t first, count, taps;
    float *weights;
} channels;

static channels load_channels(const conv_inputs *in, int64_t first, float *weights) {
    channels c = {in, first, min_i64(BLOCK, last_size(in->x) - first), last_size(in->weight), weights};
    for (int64_t tap = 0; tap < c.taps; tap++) {
        for (int64_t i = 0; i < BLOCK; i++)
            weights[tap * BLOCK + i] = i < c.count ? (float)get(in->weight, (first + i) * c.taps + tap) : 0;
    }
    return c;
}

static inline int64_t row_offset(const channels *c, branch b, int64_t t) {
    return (b.first_row + t) * last_size(c->in->x) + c->first;
}

// Which row of all the tails holds the input `t` places, a negative number, after a slot's last.
static inline int64_t tail_row(const channels *c, int64_t slot, int64_t t) {
    return (slot + 1) * (c->taps - 1) + t;
}

static inline int64_t tail_offset(const channels *c, int64_t slot, int64_t t) {
    return tail_row(c, slot, t) * last_size(c->in->x) + c->first;
}

// From channel `i` on, a branch's input number `t`; those before its first are in its source.
ALWAYS_INLINE vec input(const channels *c, branch b, int64_t t, int64_t i) {
    if (t >= 0)
        return vec_load(c->in->x, row_offset(c, b, t) + i, c->count - i);
    return b.source < 0 ? vec_of(0) : vec_load(c->in->tails, tail_offset(c, b.source, t) + i, c->count - i);
}

static void convolve(const short_conv_args *args, const channels *c, branch b) {
    for (int64_t t = 0; t < b.rows; t++) {
        for (int64_t i = 0; i < c->count; i += LANES) {
            vec sum = args->bias ? vec_load(args->bias, c->first + i, c->count - i) : vec_of(0);
            for (int64_t tap = 0; tap < c->taps; tap++)
                sum = vec_fma(vec_read(c->weights + tap * BLOCK + i), input(c, b, t + tap + 1 - c->taps, i), sum);
            vec_store(args->y, row_offset(c, b, t) + i, c->count - i, sum);
        }
    }
    // Oldest first, since the target may be the source.
    for (int64_t t = 1 - c->taps; b.target >= 0 && t < 0; t++) {
        for (int64_t i = 0; i < c->count; i += LANES)
            vec_store(c->in->tails, tail_offset(c, b.target, t) + i, c->count - i, input(c, b, b.rows + t, i));
    }
}

CPU_BODY(short_conv) {
    const conv_inputs *in = &args->in;
    int threads = team_size(context, in->x->count);
    int64_t each = last_size(in->weight) * BLOCK;
    float *memory = context->workspace(context, (size_t)(threads * each) * sizeof *memory);
    if (!memory)
        return NO_WORKSPACE;
#pragma omp parallel for num_threads(threads)
    for (int64_t first = 0; first < last_size(in->x); first += BLOCK) {
        const channels c = load_channels(in, first, memory + omp_get_thread_num() * each);
        for (int64_t i = 0; i < in->branches->shape[0]; i++)
            convolve(args, &c, branch_at(in->branches, i));
    }
    return NULL;
}

ALWAYS_INLINE void add_to(float *sums, vec more) {
    vec_write(sums, vec_read(sums) + more);
}

// `dweights` is [taps, BLOCK], and `dtails` [the rows of all tails, BLOCK].
static void convolve_backward(const short_conv_backward_args *args, const channels *c, branch b, float *dweights,
                              float *dtails) {
    for (int64_t t = b.source < 0 ? 0 : 1 - c->taps; t < b.rows; t++) {
        bool is_in_target = b.target >= 0 && t > b.rows - c->taps;
        for (int64_t i = 0; i < c->count; i += LANES) {
            vec x = input(c, b, t, i);
            vec dx = is_in_target ? vec_read(dtails + tail_row(c, b.target, t - b.rows) * BLOCK + i) : vec_of(0);
            for (int64_t reader = max_i64(t, 0); reader < min_i64(t + c->taps, b.rows); reader++) {
                int64_t at = (c->taps - 1 - (reader - t)) * BLOCK + i;
                vec dy = vec_load(args->dy, row_offset(c, b, reader) + i, c->count - i);
                dx = vec_fma(dy, vec_read(c->weights + at), dx);
                add_to(dweights + at, dy * x);
            }
            if (t >= 0)
                vec_store(args->dx, row_offset(c, b, t) + i, c->count - i, dx);
            else
                add_to(dtails + tail_row(c, b.source, t) * BLOCK + i, dx);
        }
    }
}

CPU_BODY(short_conv_backward) {
    const conv_inputs *in = &args->in;
    int threads = team_size(context, in->x->count);
    int64_t taps = last_size(in->weight), each = (2 * taps + in->tails->shape[0] * (taps - 1)) * BLOCK;
    float *memory = context->workspace(context, (size_t)(threads * each) * sizeof *memory);
    if (!memory)
        return NO_WORKSPACE;
#pragma omp parallel for num_threads(threads)
    for (int64_t first = 0; first < last_size(in->x); first += BLOCK) {
        float *own = memory + omp_get_thread_num() * each, *dweights = own + taps * BLOCK;
        memset(own, 0, (size_t)each * sizeof *own);
        const channels c = load_channels(in, first, own);
        for (int64_t i = in->branches->shape[0] - 1; i >= 0; i--)
            convolve_backward(args, &c, branch_at(in->branches, i), dweights, dweights + taps * BLOCK);
        for (int64_t i = 0; args->dweight && i < c.count * taps; i++)
            ((float *)args->dweight->data)[first * taps + i] += dweights[i % taps * BLOCK + i / taps];
    }
    return NULL;
}
