// A thread takes a pack of channels. All rows first go side by side, as if they were one branch. That is wrong only
// where real branches meet, so a thread for each tree then does those rows again, and passes the tails on.
#include "kernels/cuda/branches.cuh"
#include "kernels/cuda/folds.cuh"

namespace {

struct Conv {
    Branches branches;
    Floats tails, x, weight;
    int64_t channels, taps;

    Conv(rille_context *context, const conv_inputs &in, int slot)
        : branches{*in.branches, in.x->shape[0], in.tails->shape[0], {context, slot}}, tails(in.tails), x(in.x),
          weight(in.weight), channels(last_size(in.x)), taps(last_size(in.weight)) {}

    Geometry thread_for_each_pack_of(int64_t jobs) const {
        return thread_for_each(jobs * ceil_div(channels, PACK));
    }
};

using Values = float[PACK];

DEVICE void add_products(Values &sums, const Values &a, const Values &b) {
    UNROLL
    for (int i = 0; i < PACK; i++)
        sums[i] = fmaf(a[i], b[i], sums[i]);
}

// A pack of channels, and the row, tree or tap that they are for.
struct Channels {
    const Conv &p;
    int64_t job, first, left;

    DEVICE Channels(const Conv &p, int64_t number) : p(p) {
        job = number / ceil_div(p.channels, PACK);
        first = (number - job * ceil_div(p.channels, PACK)) * PACK;
        left = p.channels - first;
    }

    DEVICE branch all_rows() const {
        return {0, int32_t(p.branches.rows), -1, -1, 0};
    }
    DEVICE int64_t row_offset(branch b, int64_t t) const {
        return (b.first_row + t) * p.channels + first;
    }
    // Of the input `t` places, a negative number, after a slot's last.
    DEVICE int64_t tail_offset(int64_t slot, int64_t t) const {
        return ((slot + 1) * (p.taps - 1) + t) * p.channels + first;
    }
    DEVICE void read_tap(Values &to, int64_t tap) const {
        p.weight.read(to, first * p.taps + tap, left, p.taps);
    }
    // A branch's input number `t`. Those before its first are in its source, or else zeros.
    DEVICE void read_input(Values &to, branch b, int64_t t) const {
        if (t >= 0)
            p.x.read(to, row_offset(b, t), left);
        else
            p.tails.read(to, b.source < 0 ? 0 : tail_offset(b.source, t), b.source < 0 ? 0 : left);
    }
};

struct ConvForward {
    Conv in;
    Floats bias, y;
};

DEVICE void convolve(const ConvForward &p, const Channels &own, branch b, int64_t t) {
    Values sums = {}, weights, inputs;
    if (p.bias.data)
        p.bias.read(sums, own.first, own.left);
    for (int64_t tap = 0; tap < p.in.taps; tap++) {
        own.read_tap(weights, tap);
        own.read_input(inputs, b, t + tap + 1 - p.in.taps);
        add_products(sums, weights, inputs);
    }
    p.y.write(own.row_offset(b, t), own.left, sums);
}

__global__ void __launch_bounds__(THREADS) convolve_rows(const __grid_constant__ ConvForward p) {
    const Channels own(p.in, grid_thread());
    if (own.job < p.in.branches.rows)
        convolve(p, own, own.all_rows(), own.job);
}

__global__ void __launch_bounds__(THREADS) join_branches(const __grid_constant__ ConvForward p) {
    const Channels own(p.in, grid_thread());
    if (own.job >= p.in.branches.count())
        return;
    p.in.branches.each_of_tree(own.job, false, [&](branch b) {
        for (int64_t t = 0; t < min_i64(b.rows, p.in.taps - 1); t++)
            convolve(p, own, b, t);
        // Oldest first, since the target may be the source.
        for (int64_t t = 1 - p.in.taps; b.target >= 0 && t < 0; t++) {
            Values inputs;
            own.read_input(inputs, b, b.rows + t);
            p.in.tails.write(own.tail_offset(b.target, t), own.left, inputs);
        }
    });
}

struct ConvBackward {
    Conv in;
    Floats dy, dx;
    float *dtails, *dweight;
};

DEVICE void add_dtail(Values &sums, const ConvBackward &p, const Channels &own, int64_t slot, int64_t t) {
    Pack<float> more = load(p.dtails + own.tail_offset(slot, t), own.left);
    UNROLL
    for (int i = 0; i < PACK; i++)
        sums[i] += more[i];
}

// For a branch's input number `t`, which may lie in its source, and may go into its target.
DEVICE void convolve_backward(const ConvBackward &p, const Channels &own, branch b, int64_t t) {
    Values sums = {}, weights, grads;
    if (b.target >= 0 && t > b.rows - p.in.taps)
        add_dtail(sums, p, own, b.target, t - b.rows);
    for (int64_t reader = max_i64(t, 0); reader < min_i64(t + p.in.taps, b.rows); reader++) {
        own.read_tap(weights, p.in.taps - 1 - (reader - t));
        p.dy.read(grads, own.row_offset(b, reader), own.left);
        add_products(sums, weights, grads);
    }
    if (t >= 0)
        return p.dx.write(own.row_offset(b, t), own.left, sums);
    add_dtail(sums, p, own, b.source, t);
    store(p.dtails + own.tail_offset(b.source, t), own.left, sums);
}

__global__ void __launch_bounds__(THREADS) convolve_rows_backward(const __grid_constant__ ConvBackward p) {
    const Channels own(p.in, grid_thread());
    if (own.job < p.in.branches.rows)
        convolve_backward(p, own, own.all_rows(), own.job);
}

__global__ void __launch_bounds__(THREADS) join_branches_backward(const __grid_constant__ ConvBackward p) {
    const Channels own(p.in, grid_thread());
    if (own.job >= p.in.branches.count())
        return;
    p.in.branches.each_of_tree(own.job, true, [&](branch b) {
        for (int64_t t = max_i64(0, b.rows + 1 - p.in.taps); t < b.rows; t++)
            convolve_backward(p, own, b, t);
        for (int64_t t = 1 - p.in.taps; b.source >= 0 && t < 0; t++)
            convolve_backward(p, own, b, t);
    });
}

// Here a warp takes one tap of a pack, and its lanes share out the rows.
__global__ void __launch_bounds__(THREADS) add_tap_gradients(const __grid_constant__ ConvBackward p) {
    const Channels own(p.in, grid_thread() / WARP);
    const int64_t tap = own.job;
    if (tap >= p.in.taps)
        return;
    Values sums = {}, grads, inputs;
    for (int64_t index = 0; index < p.in.branches.count(); index++) {
        const branch b = p.in.branches[index];
        for (int64_t t = lane(); t < b.rows; t += WARP) {
            p.dy.read(grads, own.row_offset(b, t), own.left);
            own.read_input(inputs, b, t + tap + 1 - p.in.taps);
            add_products(sums, grads, inputs);
        }
    }
    UNROLL
    for (int i = 0; i < PACK; i++) {
        float sum = warp_fold(sums[i], Add());
        if (lane() == i && i < own.left)
            p.dweight[(own.first + i) * p.in.taps + tap] += sum;
    }
}

} // namespace

CUDA_BODY(short_conv) {
    ConvForward p = {{context, args->in, SLOT_short_conv}, args->bias, args->y};
    TRY(launch(context, convolve_rows, p.in.thread_for_each_pack_of(p.in.branches.rows), p));
    return launch(context, join_branches, p.in.thread_for_each_pack_of(p.in.branches.count()), p);
}

CUDA_BODY(short_conv_backward) {
    size_t bytes = args->in.tails->count * sizeof(float);
    float *dtails = static_cast<float *>(context->workspace(context, bytes));
    if (!dtails)
        return NO_WORKSPACE;
    TRY(clear(context, dtails, bytes));
    ConvBackward p = {
        {context, args->in, SLOT_short_conv_backward}, args->dy, args->dx, dtails, elements<float>(args->dweight)};
    TRY(launch(context, convolve_rows_backward, p.in.thread_for_each_pack_of(p.in.branches.rows), p));
    TRY(launch(context, join_branches_backward, p.in.thread_for_each_pack_of(p.in.branches.count()), p));
    return launch(context, add_tap_gradients, p.in.thread_for_each_pack_of(p.dweight ? p.in.taps * WARP : 0), p);
}
