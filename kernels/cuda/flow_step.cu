#include "kernels/cuda/folds.cuh"
#include "kernels/cuda/packs.cuh"

namespace {

template <class T> struct Samples {
    const float *latents;
    const T *velocity;
    const flow_terms *terms;
    int64_t count; // of a sample's elements
};

template <class T> Samples<T> samples_of(tensor latents, tensor velocity, tensor terms) {
    return {elements<float>(latents), elements<T>(velocity), elements<flow_terms>(terms), latents->shape[1]};
}

DEVICE float mean_of(const flow_terms &terms, float latent, float velocity) {
    return fmaf(latent, terms.of_latents, velocity * terms.of_velocity);
}

template <class T> struct Step {
    Samples<T> in;
    const float *draw;
    float *next, *clean, *logprobs;
    bool is_given;
};

// A block takes a sample, so the order of its sum follows from its size alone.
template <class T> __global__ void __launch_bounds__(MAX_THREADS) take_step(const __grid_constant__ Step<T> p) {
    const flow_terms terms = p.in.terms[blockIdx.x];
    const int64_t first = blockIdx.x * p.in.count;
    double squares = 0;
    each_own_pack(p.in.count, [&](int64_t at, int64_t left) {
        Pack<float> latents = load(p.in.latents + first + at, left), draws = load(p.draw + first + at, left);
        Pack<T> velocity = load(p.in.velocity + first + at, left);
        float next[PACK], clean[PACK], part = 0;
        UNROLL
        for (int i = 0; i < PACK; i++) {
            float mean = mean_of(terms, latents[i], velocity[i]);
            next[i] = p.is_given ? draws[i] : fmaf(draws[i], terms.deviation, mean);
            clean[i] = fmaf(velocity[i], -terms.sigma, latents[i]);
            part = fmaf(next[i] - mean, next[i] - mean, part);
        }
        squares += part;
        store(p.next + first + at, left, next);
        store(p.clean + first + at, left, clean);
    });
    squares = block_fold(squares, Add());
    if (threadIdx.x == 0)
        p.logprobs[blockIdx.x] = float(-squares / (2.0 * terms.deviation * terms.deviation * double(p.in.count)));
}

template <class T> struct StepBackward {
    Samples<T> in;
    const float *next, *dlogprobs;
    float *dlatents;
    T *dvelocity;
    int64_t samples;
};

template <class T>
__global__ void __launch_bounds__(THREADS) take_step_backward(const __grid_constant__ StepBackward<T> p) {
    int64_t packs = ceil_div(p.in.count, PACK), sample = grid_thread() / packs, column = grid_thread() % packs * PACK;
    if (sample >= p.samples)
        return;
    const flow_terms terms = p.in.terms[sample];
    const int64_t at = sample * p.in.count + column, left = p.in.count - column;
    const float scale = float(double(p.dlogprobs[sample]) / terms.deviation / terms.deviation / double(p.in.count));
    Pack<float> latents = load(p.in.latents + at, left), next = load(p.next + at, left);
    Pack<T> velocity = load(p.in.velocity + at, left);
    float dlatents[PACK], dvelocity[PACK];
    UNROLL
    for (int i = 0; i < PACK; i++) {
        float dmean = (next[i] - mean_of(terms, latents[i], velocity[i])) * scale;
        dlatents[i] = dmean * terms.of_latents;
        dvelocity[i] = dmean * terms.of_velocity;
    }
    store(p.dlatents + at, left, dlatents);
    store(p.dvelocity + at, left, dvelocity);
}

} // namespace

CUDA_BODY(flow_step) {
    return with_float_type(args->velocity, [&](auto type) {
        using T = decltype(type);
        Step<T> p = {samples_of<T>(args->latents, args->velocity, args->terms),
                     elements<float>(args->draw),
                     elements<float>(args->next),
                     elements<float>(args->clean),
                     elements<float>(args->logprobs),
                     args->is_given != 0};
        return launch(context, take_step<T>, {args->logprobs->count, threads_for_row(p.in.count, PACK), FOLD_BYTES}, p);
    });
}

CUDA_BODY(flow_step_backward) {
    return with_float_type(args->velocity, [&](auto type) {
        using T = decltype(type);
        StepBackward<T> p = {samples_of<T>(args->latents, args->velocity, args->terms),
                             elements<float>(args->next),
                             elements<float>(args->dlogprobs),
                             elements<float>(args->dlatents),
                             elements<T>(args->dvelocity),
                             args->dlogprobs->count};
        return launch(context, take_step_backward<T>, thread_for_each(p.samples * ceil_div(p.in.count, PACK)), p);
    });
}
