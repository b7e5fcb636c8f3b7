// RMS norm is layer norm with no mean and no bias, and adaptive norm is that with several weights. A block takes a row,
// and reads it again from its cache in each pass.
#include "kernels/cuda/folds.cuh"
#include "kernels/cuda/packs.cuh"

namespace {

template <class T> struct Norm {
    const T *x, *weight, *bias;
    T *y;
    float *mean, *rstd;
    int64_t width, rows_per_weight;
    float eps, offset;
};

// The mean of term(x) over a row.
template <class T, class Term> DEVICE float row_mean(const T *x, int64_t width, Term term) {
    float sum = 0;
    each_own_pack(width, [&](int64_t at, int64_t left) {
        Pack<T> values = load(x + at, left);
        float part = 0;
        UNROLL
        for (int i = 0; i < PACK; i++)
            part += i < left ? term(values[i]) : 0;
        sum += part;
    });
    return block_fold(sum, Add()) / float(width);
}

template <class T> __global__ void __launch_bounds__(MAX_THREADS) normalize(const __grid_constant__ Norm<T> p) {
    const T *x = p.x + blockIdx.x * p.width;
    float mean = p.mean ? row_mean(x, p.width, [](float value) { return value; }) : 0;
    float variance = row_mean(x, p.width, [&](float value) { return (value - mean) * (value - mean); });
    float rstd = 1 / sqrtf(variance + p.eps);
    const int64_t own = blockIdx.x / p.rows_per_weight * p.width;
    each_own_pack(p.width, [&](int64_t at, int64_t left) {
        Pack<T> values = load(x + at, left), weights = load(p.weight + own + at, left);
        Pack<T> biases = p.bias ? load(p.bias + own + at, left) : Pack<T>{};
        float y[PACK];
        UNROLL
        for (int i = 0; i < PACK; i++)
            y[i] = fmaf((values[i] - mean) * rstd, weights[i] + p.offset, biases[i]);
        store(p.y + blockIdx.x * p.width + at, left, y);
    });
    if (threadIdx.x == 0) {
        p.rstd[blockIdx.x] = rstd;
        if (p.mean)
            p.mean[blockIdx.x] = mean;
    }
}

const char *forward(rille_context *context, const layer_norm_args &args, double offset = 0) {
    return with_float_type(args.x, [&](auto type) {
        using T = decltype(type);
        Norm<T> p = {elements<T>(args.x),
                     elements<T>(args.weight),
                     elements<T>(args.bias),
                     elements<T>(args.y),
                     elements<float>(args.mean),
                     elements<float>(args.rstd),
                     last_size(args.x),
                     rows_per_weight(args.weight, args.rstd),
                     float(args.eps),
                     float(offset)};
        return launch(context, normalize<T>, {args.rstd->count, threads_for_row(p.width, 4 * PACK), FOLD_BYTES}, p);
    });
}

// A block takes a slab of one weight's rows, and sums their parts of its gradient. A second kernel adds up the slabs.
constexpr int64_t LEAST_SLAB = 8, MOST_PARTIALS = 1 << 22;

template <class T> struct NormBackward {
    const T *dy, *x, *weight;
    const float *mean, *rstd;
    T *dx;
    float *partials;                  // [slabs, width], or NULL for a frozen weight
    int64_t rows, slabs, slab, width; // the first two for each weight
    float offset;
    bool sums_in_shared;
};

struct Pair {
    float first, second;
    DEVICE Pair operator+(Pair other) const {
        return {first + other.first, second + other.second};
    }
};

template <class T> DEVICE void row_backward(const NormBackward<T> &p, int64_t row, int64_t own, float *sums) {
    const T *dy = p.dy + row * p.width, *x = p.x + row * p.width;
    const float mean = p.mean ? p.mean[row] : 0, rstd = p.rstd[row];
    Pair along = {0, 0}; // the gradient's parts along the ones and along the normalised row
    each_own_pack(p.width, [&](int64_t at, int64_t left) {
        Pack<T> grads = load(dy + at, left), values = load(x + at, left), weights = load(p.weight + own + at, left);
        UNROLL
        for (int i = 0; i < PACK; i++) {
            float grad = grads[i] * (weights[i] + p.offset);
            along = along + Pair{grad, grad * ((values[i] - mean) * rstd)};
        }
    });
    along = block_fold(along, Add());
    const float along_ones = p.mean ? along.first / float(p.width) : 0, along_x = along.second / float(p.width);
    each_own_pack(p.width, [&](int64_t at, int64_t left) {
        Pack<T> grads = load(dy + at, left), values = load(x + at, left), weights = load(p.weight + own + at, left);
        Pack<float> before = sums ? load(sums + at, left) : Pack<float>{};
        float dx[PACK], after[PACK];
        UNROLL
        for (int i = 0; i < PACK; i++) {
            float normal = (values[i] - mean) * rstd;
            dx[i] = fmaf(-normal, along_x, fmaf(grads[i], weights[i] + p.offset, -along_ones)) * rstd;
            after[i] = fmaf(grads[i], normal, before[i]);
        }
        store(p.dx + row * p.width + at, left, dx);
        if (sums)
            store<true>(sums + at, left, after);
    });
}

// Each thread alone touches its columns of the sums, so they need no barrier.
template <class T>
__global__ void __launch_bounds__(MAX_THREADS) normalize_backward(const __grid_constant__ NormBackward<T> p) {
    float *partial = p.partials ? p.partials + blockIdx.x * p.width : nullptr;
    float *sums = p.sums_in_shared ? shared_memory<float>() + FOLD_BYTES / sizeof(float) : partial;
    each_own_pack(sums ? p.width : 0, [&](int64_t at, int64_t left) {
        const float zeros[PACK] = {};
        store<true>(sums + at, left, zeros);
    });
    const int64_t sample = blockIdx.x / p.slabs, first = blockIdx.x % p.slabs * p.slab;
    for (int64_t row = first; row < min_i64(p.rows, first + p.slab); row++)
        row_backward(p, sample * p.rows + row, sample * p.width, sums);
    each_own_pack(p.sums_in_shared ? p.width : 0, [&](int64_t at, int64_t left) {
        Pack<float> own = load(sums + at, left);
        float values[PACK];
        UNROLL
        for (int i = 0; i < PACK; i++)
            values[i] = own[i];
        store(partial + at, left, values);
    });
}

struct Slabs {
    float *dweight;
    const float *partials;
    int64_t slabs, width;
};

// A block takes 32 columns of one weight, and each of its warps some of the slabs.
__global__ void __launch_bounds__(MAX_THREADS) add_slabs(const __grid_constant__ Slabs p) {
    const int64_t blocks_each = ceil_div(p.width, WARP), sample = blockIdx.x / blocks_each;
    const int64_t column = blockIdx.x % blocks_each * WARP + lane();
    double *by_thread = shared_memory<double>(), sum = 0;
    const int warps = blockDim.x / WARP;
    const int64_t slabs = column < p.width ? p.slabs : 0;
#pragma unroll 8
    for (int64_t slab = warp(); slab < slabs; slab += warps)
        sum += p.partials[(sample * p.slabs + slab) * p.width + column];
    by_thread[threadIdx.x] = sum;
    __syncthreads();
    if (warp() > 0 || column >= p.width)
        return;
    for (int other = 1; other < warps; other++)
        sum += by_thread[other * WARP + lane()];
    p.dweight[sample * p.width + column] = float(p.dweight[sample * p.width + column] + sum);
}

const char *backward(rille_context *context, const layer_norm_backward_args &args, double offset = 0) {
    int64_t rows = rows_per_weight(args.weight, args.rstd), samples = args.rstd->count / max_i64(rows, 1);
    int64_t width = last_size(args.x);
    int64_t slab = args.dweight ? max_i64(LEAST_SLAB, ceil_div(args.x->count, MOST_PARTIALS)) : 1,
            slabs = ceil_div(rows, slab);
    size_t row_bytes = width * sizeof(float);
    float *partials =
        args.dweight ? static_cast<float *>(context->workspace(context, samples * slabs * row_bytes)) : nullptr;
    if (args.dweight && !partials)
        return NO_WORKSPACE;
    bool sums_in_shared = partials && FOLD_BYTES + row_bytes <= 48 << 10;
    TRY(with_float_type(args.x, [&](auto type) {
        using T = decltype(type);
        NormBackward<T> p = {elements<T>(args.dy),
                             elements<T>(args.x),
                             elements<T>(args.weight),
                             elements<float>(args.mean),
                             elements<float>(args.rstd),
                             elements<T>(args.dx),
                             partials,
                             rows,
                             slabs,
                             slab,
                             width,
                             float(offset),
                             sums_in_shared};
        Geometry geometry = {samples * slabs, threads_for_row(width, PACK),
                             FOLD_BYTES + (sums_in_shared ? row_bytes : 0)};
        return launch(context, normalize_backward<T>, geometry, p);
    }));
    int threads = threads_for_row(slabs * WARP, 8);
    Geometry columns = {partials ? samples * ceil_div(width, WARP) : 0, threads, threads * sizeof(double)};
    return launch(context, add_slabs, columns, {elements<float>(args.dweight), partials, slabs, width});
}

} // namespace

CUDA_BODY(layer_norm) {
    return forward(context, *args);
}

CUDA_BODY(layer_norm_backward) {
    return backward(context, *args);
}

CUDA_BODY(rms_norm) {
    return forward(context, {args->x, args->weight, nullptr, args->eps, args->y, nullptr, args->rstd}, args->offset);
}

CUDA_BODY(rms_norm_backward) {
    return backward(context, {args->dweight, args->dy, args->x, args->weight, nullptr, args->rstd, args->dx},
                    args->offset);
}

CUDA_BODY(adaptive_norm) {
    return forward(context, *args);
}

CUDA_BODY(adaptive_norm_backward) {
    return backward(context, *args);
}
