// A warp takes a token.
#include "kernels/cuda/folds.cuh"
#include "kernels/cuda/packs.cuh"

namespace {

struct Route {
    int32_t *experts;
    Floats logits;
    float *weights;
    int64_t tokens, count, picks;
    bool normalize;

    Route(const route_args &args)
        : experts(elements<int32_t>(args.experts)), logits(args.logits), weights(elements<float>(args.weights)),
          tokens(args.logits->shape[0]), count(last_size(args.logits)), picks(last_size(args.experts)),
          normalize(args.normalize) {}

    DEVICE float logit(int64_t token, int64_t expert) const {
        return logits.get(token * count + expert);
    }
};

// Orders a token's experts with no ties, whatever the logits are: by logit, and then the first above the others.
using Rank = unsigned long long;
constexpr Rank ABOVE_ALL = ~Rank(0);

DEVICE int32_t expert_of(Rank rank) {
    return int32_t(INT32_MAX - uint32_t(rank));
}

DEVICE Rank best_below(const Route &p, int64_t token, Rank limit) {
    Rank best = 0;
    for (int64_t expert = lane(); expert < p.count; expert += WARP) {
        Rank rank = Rank(ordered_bits(p.logit(token, expert))) << 32 | uint32_t(INT32_MAX - expert);
        best = rank < limit ? max(best, rank) : best;
    }
    return warp_fold(best, Larger());
}

DEVICE float largest_logit(const Route &p, int64_t token) {
    return p.logit(token, expert_of(best_below(p, token, ABOVE_ALL)));
}

DEVICE float sum_of_exp(const Route &p, int64_t token, float largest) {
    float total = 0;
    for (int64_t expert = lane(); expert < p.count; expert += WARP)
        total += expf(p.logit(token, expert) - largest);
    return warp_fold(total, Add());
}

__global__ void __launch_bounds__(THREADS) pick_experts(const __grid_constant__ Route p) {
    const int64_t token = grid_thread() / WARP;
    if (token >= p.tokens)
        return;
    const float largest = largest_logit(p, token);
    float *weights = p.weights + token * p.picks, total = 0;
    Rank rank = ABOVE_ALL;
    for (int64_t pick = 0; pick < p.picks; pick++) {
        rank = best_below(p, token, rank);
        if (lane() == pick % WARP) {
            p.experts[token * p.picks + pick] = expert_of(rank);
            weights[pick] = expf(p.logit(token, expert_of(rank)) - largest);
            total += weights[pick];
        }
    }
    total = p.normalize ? warp_fold(total, Add()) : sum_of_exp(p, token, largest);
    for (int64_t pick = lane(); pick < p.picks; pick += WARP)
        weights[pick] /= total;
}

struct RouteBackward {
    Route in;
    const float *dweights;
    Floats dlogits;
    Reporter reporter;
};

__global__ void __launch_bounds__(THREADS, 4) pick_experts_backward(const __grid_constant__ RouteBackward p) {
    const Route &in = p.in;
    const int64_t token = grid_thread() / WARP, first = token * in.picks, end = first + in.picks;
    if (token >= in.tokens)
        return;
    float expected = 0;
    for (int64_t at = first + lane(); at < end; at += WARP) {
        p.reporter.accepts(in.experts[at], in.count);
        expected = fmaf(in.weights[at], p.dweights[at], expected);
    }
    expected = warp_fold(expected, Add());
    const float largest = largest_logit(in, token);
    const float factor = in.normalize ? 0 : -expected / sum_of_exp(in, token, largest);
    for (int64_t expert = lane(); expert < in.count; expert += WARP) {
        float grad = expf(in.logit(token, expert) - largest) * factor;
        for (int64_t at = first; at < end; at++) {
            if (in.experts[at] == expert)
                grad = in.weights[at] * (p.dweights[at] - expected);
        }
        p.dlogits.set(token * in.count + expert, grad);
    }
}

} // namespace

CUDA_BODY(route) {
    if (args->weights->count == 0)
        return nullptr;
    return launch(context, pick_experts, warp_for_each(args->logits->shape[0]), Route(*args));
}

CUDA_BODY(route_backward) {
    if (args->dlogits->count == 0)
        return nullptr;
    RouteBackward p = {args->forward, elements<float>(args->dweights), args->dlogits, {context, SLOT_route_backward}};
    return launch(context, pick_experts_backward, warp_for_each(p.in.tokens), p);
}
