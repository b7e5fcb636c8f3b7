// Attention's entries: the choice of kernels, and what backward needs first.
#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/folds.cuh"

namespace {

constexpr const char *TOO_LARGE = "the GPU's kernels count rows and heads in 32 bits, and these have more";

bool fits_32_bits(const attention_inputs &in) {
    const int64_t *shape = in.q->shape;
    return max_i64(shape[1], 1) * shape[2] < 1 << 30 && shape[0] < 1 << 30 && in.k->shape[1] < 1 << 30 &&
           in.segments->shape[0] < 1 << 30 && (!in.key_rows || in.key_rows->count < 1 << 30);
}

Attention parameters(rille_context *context, const attention_inputs &in, tensor out, tensor lse, int slot) {
    const int64_t *shape = in.q->shape, kv_heads = in.k->shape[2];
    return {in.q,
            in.k,
            in.v,
            out,
            elements<float>(lse),
            segment_list_of(&in),
            elements<int32_t>(in.key_rows),
            int(shape[0]),
            int(shape[2]),
            int(kv_heads),
            int(shape[2] / kv_heads),
            int(shape[3]),
            int(in.k->shape[1]),
            int(in.window ? min_i64(in.window, NO_WINDOW) : NO_WINDOW),
            float(in.scale),
            {context, slot}};
}

bool is_wide(tensor t) {
    for (int d = 0; d < 3; d++) {
        if (t->shape[d] > 1 && t->strides[d] % PACK != 0)
            return false;
    }
    return is_wide_address(t->data) && t->strides[1] < 1 << 30;
}

bool suits_flash(const attention_inputs &in) {
    int64_t width = last_size(in.q);
    bool has_kernel = width == 64 || width == 96 || width == 128 || width == 256;
    return in.q->dtype == RILLE_BF16 && has_kernel && float(in.scale) > 0 && is_wide(in.q) && is_wide(in.k) &&
           is_wide(in.v);
}

// The shapes tell only the segments' average size. Both kernels take any segment, and give the same bits.
bool is_decoding(const rille_context *context, const Attention &p) {
    const Tiles forced = device_of(context)->tiles;
    if (forced != Tiles::AS_THEY_PAY)
        return forced == Tiles::DECODE;
    return p.segments.queries * p.group <= DECODE_ROWS * p.segments.count;
}

constexpr int ROW_LANES = 8;

template <class T>
__global__ void __launch_bounds__(THREADS) find_expected(const __grid_constant__ AttentionBackward p) {
    int64_t rows = p.in.statistic(p.in.batches, 0, 0), row = min_i64(grid_thread() / ROW_LANES, rows - 1);
    float sum = 0;
    for (int at = lane() % ROW_LANES * PACK; at < p.in.width; at += ROW_LANES * PACK) {
        Pack<T> grads = load(static_cast<T *>(p.dout.data) + row * p.in.width + at, p.in.width - at);
        Pack<T> values = load(static_cast<T *>(p.in.out.data) + row * p.in.width + at, p.in.width - at);
        UNROLL
        for (int i = 0; i < PACK; i++)
            sum = fmaf(grads[i], values[i], sum);
    }
    sum = warp_fold<ROW_LANES>(sum, Add());
    if (grid_thread() == row * ROW_LANES)
        p.expected[row] = sum;
}

// A block for each segment.
__global__ void __launch_bounds__(THREADS) find_ranges(const __grid_constant__ AttentionBackward p) {
    p.in.report_flaws();
    const segment part = p.in.segments.parts[blockIdx.x];
    if (part.queries == 0 || segment_flaw(&p.in.segments, blockIdx.x))
        return;
    for (int key = p.in.passed_keys(part, 0) + int(threadIdx.x); key < part.keys; key += THREADS) {
        int row = p.in.key_row(part, key);
        if (p.in.is_stored(row)) {
            KeyRange *range = &p.ranges[row / KEY_TILE * p.in.segments.count + blockIdx.x];
            atomicMin(&range->first, unsigned(key));
            atomicMax(&range->last, key);
        }
    }
}

} // namespace

CUDA_BODY(attention) {
    if (!fits_32_bits(args->in))
        return TOO_LARGE;
    if (args->lse->count == 0)
        return nullptr;
    Attention p = parameters(context, args->in, args->out, args->lse, SLOT_attention);
    if (!suits_flash(args->in))
        return general_forward(context, p, args->in.q);
    return is_decoding(context, p) ? flash_decode(context, p) : flash_forward(context, p);
}

CUDA_BODY(attention_backward) {
    if (!fits_32_bits(args->in))
        return TOO_LARGE;
    if (args->lse->count == 0 && args->dk->count == 0)
        return nullptr;
    gpu *device = device_of(context);
    int64_t segments = args->in.segments->shape[0], rows = args->lse->count;
    size_t range_bytes = ceil_div(args->dk->shape[1], KEY_TILE) * segments * sizeof(KeyRange);
    char *memory = static_cast<char *>(context->workspace(context, range_bytes + rows * sizeof(float)));
    if (!memory)
        return NO_WORKSPACE;
    AttentionBackward p = {parameters(context, args->in, args->out, args->lse, SLOT_attention_backward),
                           args->dout,
                           args->dq,
                           args->dk,
                           args->dv,
                           reinterpret_cast<float *>(memory + range_bytes),
                           reinterpret_cast<KeyRange *>(memory)};
    if (range_bytes > 0)
        TRY_CUDA(device, cudaMemsetAsync(p.ranges, 0xff, range_bytes, device->stream));
    TRY(launch(context, find_ranges, {segments, THREADS}, p));
    TRY(with_float_type(args->out, [&](auto type) {
        return launch(context, find_expected<decltype(type)>, thread_for_each(rows * ROW_LANES), p);
    }));
    bool is_flash = suits_flash(args->in) && is_wide(args->dout);
    return is_flash ? flash_backward(context, p) : general_backward(context, p, args->in.q);
}
