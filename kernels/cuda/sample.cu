// Sampling without a sort, a block to a row. Top-k finds its limit a byte at a time, and top-p draws again, as
// signatures.h describes. Every thread of a block takes the same decisions from the same sums.
#include <cfloat>

#include "kernels/cuda/folds.cuh"
#include "kernels/cuda/packs.cuh"
#include "kernels/philox.h"

namespace {

constexpr int RUN = 4, BINS = 256;

struct Shared {
    char folds[FOLD_BYTES];
    double masses[MAX_THREADS / WARP];
    int counts[BINS];
};

// Tokens rank by falling logit, the lower id first among equals. The candidates are those that rank before a limit.
struct Limit {
    float logit;
    int id;
};

struct Row {
    const float *logits;
    int size;

    // Calls visit(logit, id) for the ids from `first` to `end`, of which `threads` threads each take a share.
    template <class Visit> DEVICE void each(int first, int end, int thread, int threads, Visit visit) const {
        for (int64_t at = first + int64_t(thread) * RUN; at < end; at += threads * RUN) {
            Pack<float, RUN> some = load<RUN>(logits + at, end - at);
            UNROLL
            for (int i = 0; i < RUN; i++) {
                if (at + i < end)
                    visit(some[i], int(at + i));
            }
        }
    }

    // The first of the largest logits, or a NaN.
    DEVICE Limit best() const {
        unsigned long long top = 0;
        each(0, size, threadIdx.x, blockDim.x, [&](float logit, int id) {
            top = Larger()(top, static_cast<unsigned long long>(ordered_bits(logit)) << 32 | ~uint32_t(id));
        });
        top = block_fold(top, Larger());
        return {from_ordered_bits(uint32_t(top >> 32)), int(~uint32_t(top))};
    }

    static DEVICE int part_size(int count) {
        int part = int(ceil_div(int64_t(count) * WARP, blockDim.x));
        return part > RUN ? int(round_up(part, RUN)) : part;
    }

    // Gives each warp a part of these ids, leaves the parts' masses in shared memory, and returns their sum.
    template <class Weight> DEVICE double weigh(int first, int count, Weight weight) const {
        int64_t part = part_size(count), own = min_i64(count, warp() * part);
        float sum = 0;
        each(int(first + own), int(first + min_i64(count, own + part)), lane(), WARP,
             [&](float logit, int id) { sum += weight(logit, id); });
        double mass = warp_fold(double(sum), Add()), total = 0, *masses = shared_memory<Shared>()->masses;
        __syncthreads();
        if (lane() == 0)
            masses[warp()] = mass;
        __syncthreads();
        for (unsigned other = 0; other < blockDim.x / WARP; other++)
            total += masses[other];
        return total;
    }

    // The id at which the running sum of weights passes `left`. The whole row must have just been weighed.
    template <class Weight> DEVICE int pick(double left, Weight weight) const {
        const double *masses = shared_memory<Shared>()->masses;
        for (int first = 0, count = size;; weigh(first, count, weight)) {
            // Should rounding leave something over at the end, the last part with any weight takes it.
            int chosen = 0;
            double rest = left;
            for (int part = 0; part < int(blockDim.x / WARP) && rest >= 0; part++) {
                if (masses[part] > 0)
                    chosen = part, left = rest;
                rest -= masses[part];
            }
            int skipped = chosen * part_size(count);
            first += skipped;
            count = min(part_size(count), count - skipped);
            if (count <= 1)
                return first;
        }
    }

    // The limit that leaves k candidates.
    DEVICE Limit top(int k) const {
        int *counts = shared_memory<Shared>()->counts, ties = 0;
        uint32_t known = 0, known_mask = 0;
        for (int shift = 24; shift >= 0; shift -= 8) {
            __syncthreads();
            for (int bin = threadIdx.x; bin < BINS; bin += blockDim.x)
                counts[bin] = 0;
            __syncthreads();
            each(0, size, threadIdx.x, blockDim.x, [&](float logit, int) {
                if ((ordered_bits(logit) & known_mask) == known)
                    atomicAdd(&counts[ordered_bits(logit) >> shift & (BINS - 1)], 1);
            });
            __syncthreads();
            int bin = BINS - 1;
            for (; counts[bin] < k; bin--)
                k -= counts[bin];
            ties = counts[bin];
            known |= uint32_t(bin) << shift;
            known_mask |= uint32_t(BINS - 1) << shift;
        }
        float least = from_ordered_bits(known);
        if (k == ties)
            return {least, INT32_MAX};
        auto is_tied = [&](float logit, int) { return float(logit == least); };
        weigh(0, size, is_tied);
        return {least, pick(k - 0.5, is_tied) + 1};
    }
};

struct Sampling {
    const float *logits;
    PerRow<float> temperature, top_p, min_p;
    PerRow<int32_t> top_k;
    const void *streams;
    int32_t *ids;
    int size;
    Reporter reporter;
};

DEVICE int draw(const Sampling &p, const Row &row, float largest) {
    const float coldness = fmaxf(1 / p.temperature[blockIdx.x], FLT_MIN), top_p = p.top_p[blockIdx.x];
    const int top_k = p.top_k[blockIdx.x];
    Limit last = top_k > 0 && top_k < row.size ? row.top(top_k) : Limit{-INFINITY, INT32_MAX};
    float least = 0;
    auto weight = [&](float logit, int id) {
        bool is_candidate = logit > last.logit || (logit == last.logit && id < last.id);
        float value = is_candidate ? expf((logit - largest) * coldness) : 0;
        return value < least ? 0 : value;
    };
    double mass = row.weigh(0, row.size, weight);
    const float goal = fmaxf(FLT_MIN, top_p * float(mass));
    // After the goal is set, since top-p counts the mass that min-p drops. The likeliest token has a weight of 1.
    if (p.min_p[blockIdx.x] > 0) {
        least = fminf(p.min_p[blockIdx.x], 1);
        mass = row.weigh(0, row.size, weight);
    }
    sampling_stream stream = sampling_stream_of(p.streams, blockIdx.x);
    do {
        int id = row.pick(next_uniform(&stream) * mass, weight);
        last = {row.logits[id], id};
        mass = top_p < 1 ? row.weigh(0, row.size, weight) : 0;
    } while (mass >= goal);
    return last.id;
}

__global__ void __launch_bounds__(MAX_THREADS) sample_rows(const __grid_constant__ Sampling p) {
    const Row row = {p.logits + int64_t(blockIdx.x) * p.size, p.size};
    Limit best = row.best();
    bool is_finite = best.logit - best.logit == 0;
    int id = !is_finite ? 0 : p.temperature[blockIdx.x] >= FLT_MIN ? draw(p, row, best.logit) : best.id;
    if (threadIdx.x == 0) {
        p.ids[blockIdx.x] = id;
        p.reporter.report(is_finite ? FLAW_NONE : FLAW_NO_MAXIMUM);
    }
}

} // namespace

CUDA_BODY(sample) {
    int64_t size = args->logits->shape[1];
    if (size > INT32_MAX)
        return "a row has more logits than an id can count";
    Sampling p = {elements<float>(args->logits),
                  args->temperature,
                  args->top_p,
                  args->min_p,
                  args->top_k,
                  args->streams->data,
                  elements<int32_t>(args->ids),
                  int(size),
                  {context, SLOT_sample}};
    // A pick narrows its ids by the number of warps, so there must be several.
    int threads = int(max_i64(4 * WARP, threads_for_row(size, 8 * RUN)));
    return launch(context, sample_rows, {args->ids->count, threads, sizeof(Shared)}, p);
}
