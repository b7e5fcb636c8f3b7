#include "kernels/branches.h"
#include "kernels/reference/reference.h"

// Where input number `t` of a branch, which is negative, lies among the tails.
static int64_t tail_offset(const conv_inputs *in, int64_t slot, int64_t t, int64_t channel) {
    return ((slot + 1) * in->tails->shape[1] + t) * last_size(in->x) + channel;
}

static int64_t row_offset(const conv_inputs *in, branch b, int64_t t, int64_t channel) {
    return (b.first_row + t) * last_size(in->x) + channel;
}

static double input(const conv_inputs *in, branch b, int64_t t, int64_t channel) {
    if (t >= 0)
        return get(in->x, row_offset(in, b, t, channel));
    return b.source < 0 ? 0 : get(in->tails, tail_offset(in, b.source, t, channel));
}

REFERENCE(short_conv) {
    const conv_inputs *in = &args->in;
    int64_t taps = last_size(in->weight);
    for (int64_t i = 0; i < in->branches->shape[0]; i++) {
        branch b = branch_at(in->branches, i);
        for (int64_t c = 0; c < last_size(in->x); c++) {
            for (int64_t t = 0; t < b.rows; t++) {
                double sum = args->bias ? get(args->bias, c) : 0;
                for (int64_t tap = 0; tap < taps; tap++)
                    sum += get(in->weight, c * taps + tap) * input(in, b, t + tap + 1 - taps, c);
                set(args->y, row_offset(in, b, t, c), sum);
            }
            for (int64_t t = 1 - taps; b.target >= 0 && t < 0; t++)
                set(in->tails, tail_offset(in, b.target, t, c), input(in, b, b.rows + t, c));
        }
    }
    return NULL;
}

typedef struct {
    double *x, *tails;
} input_gradients;

static void add_gradient(const conv_inputs *in, input_gradients to, branch b, int64_t t, int64_t channel, double grad) {
    if (t >= 0)
        to.x[row_offset(in, b, t, channel)] += grad;
    else if (b.source >= 0)
        to.tails[tail_offset(in, b.source, t, channel)] += grad;
}

static void channel_backward(const short_conv_backward_args *args, input_gradients grads, branch b, int64_t c) {
    const conv_inputs *in = &args->in;
    int64_t taps = last_size(in->weight);
    for (int64_t t = 1 - taps; b.target >= 0 && t < 0; t++)
        add_gradient(in, grads, b, b.rows + t, c, grads.tails[tail_offset(in, b.target, t, c)]);
    for (int64_t tap = 0; tap < taps; tap++) {
        double dweight = 0;
        for (int64_t t = 0; t < b.rows; t++) {
            double dy = get(args->dy, row_offset(in, b, t, c));
            add_gradient(in, grads, b, t + tap + 1 - taps, c, dy * get(in->weight, c * taps + tap));
            dweight += dy * input(in, b, t + tap + 1 - taps, c);
        }
        if (args->dweight)
            set(args->dweight, c * taps + tap, get(args->dweight, c * taps + tap) + dweight);
    }
}

REFERENCE(short_conv_backward) {
    const conv_inputs *in = &args->in;
    size_t bytes = (size_t)(in->x->count + in->tails->count) * sizeof(double);
    double *memory = context->workspace(context, bytes);
    if (!memory)
        return NO_WORKSPACE;
    memset(memory, 0, bytes);
    input_gradients grads = {memory, memory + in->x->count};
    for (int64_t i = in->branches->shape[0] - 1; i >= 0; i--) {
        for (int64_t c = 0; c < last_size(in->x); c++)
            channel_backward(args, grads, branch_at(in->branches, i), c);
    }
    for (int64_t i = 0; i < in->x->count; i++)
        set(args->dx, i, grads.x[i]);
    return NULL;
}
