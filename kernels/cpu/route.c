#include <float.h>

#include "kernels/cpu/cpu.h"

// A row for each thread, padded to whole vectors.
static float *take_rows(rille_context *context, int threads, tensor logits) {
    return context->workspace(context, (size_t)(threads * round_up(last_size(logits), LANES)) * sizeof(float));
}

// Copies a row's logits into the thread's own row, with -inf after them. That also marks a pick, so a logit of
// -inf is raised just above it.
static float *load_logits(float *rows, tensor logits, int64_t row) {
    int64_t count = last_size(logits);
    float *own = rows + omp_get_thread_num() * round_up(count, LANES);
    for (int64_t i = 0; i < count; i += LANES) {
        vec values = vec_max(vec_of(-FLT_MAX), vec_load(logits, row * count + i, count - i));
        vec_write(own + i, vec_select(vec_first(count - i), values, vec_of(-INFINITY)));
    }
    return own;
}

static int64_t first_largest(const float *values, int64_t count) {
    vec peak = vec_of(-INFINITY);
    for (int64_t i = 0; i < count; i += LANES)
        peak = vec_max(vec_read(values + i), peak);
    float largest = vec_largest(peak);
    int64_t at = 0;
    while (at < count - 1 && values[at] != largest)
        at++;
    return at;
}

static float sum_of_exp(const float *values, int64_t count, float largest) {
    vec total = vec_of(0);
    for (int64_t i = 0; i < count; i += LANES)
        total += vec_exp_of_negative(vec_read(values + i) - largest);
    return vec_sum(total);
}

static void route_row(const route_args *args, float *logits, int64_t row) {
    int64_t count = last_size(args->logits), picks = last_size(args->experts);
    float *weights = element_address(args->weights, row * picks);
    float largest = logits[first_largest(logits, count)], total = 0;
    for (int64_t pick = 0; pick < picks; pick++) {
        int64_t expert = first_largest(logits, count);
        set_integer(args->experts, row * picks + pick, expert);
        weights[pick] = expf(logits[expert] - largest);
        total += weights[pick];
        logits[expert] = -INFINITY;
    }
    if (!args->normalize)
        total += sum_of_exp(logits, count, largest);
    for (int64_t pick = 0; pick < picks; pick++)
        weights[pick] /= total;
}

CPU_BODY(route) {
    if (args->weights->count == 0)
        return NULL;
    int threads = team_size(context, args->logits->count);
    float *rows = take_rows(context, threads, args->logits);
    if (!rows)
        return NO_WORKSPACE;
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < args->logits->shape[0]; row++)
        route_row(args, load_logits(rows, args->logits, row), row);
    return NULL;
}

// Turns the logits into their gradients.
static void row_backward(const route_backward_args *args, float *logits, int64_t row) {
    const route_args *forward = &args->forward;
    int64_t count = last_size(forward->logits), picks = last_size(forward->experts);
    const float *weights = element_address(forward->weights, row * picks);
    const float *dweights = element_address(args->dweights, row * picks);
    float expected = 0;
    for (int64_t pick = 0; pick < picks; pick++)
        expected += weights[pick] * dweights[pick];
    float largest = logits[first_largest(logits, count)];
    float factor = forward->normalize ? 0 : -expected / sum_of_exp(logits, count, largest);
    for (int64_t i = 0; i < count; i += LANES)
        vec_write(logits + i, vec_exp_of_negative(vec_read(logits + i) - largest) * factor);
    for (int64_t pick = 0; pick < picks; pick++)
        logits[get_integer(forward->experts, row * picks + pick)] = weights[pick] * (dweights[pick] - expected);
    for (int64_t i = 0; i < count; i += LANES)
        vec_store(args->dlogits, row * count + i, count - i, vec_read(logits + i));
}

CPU_BODY(route_backward) {
    if (args->dlogits->count == 0)
        return NULL;
    int threads = team_size(context, args->dlogits->count);
    float *rows = take_rows(context, threads, args->dlogits);
    if (!rows)
        return NO_WORKSPACE;
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < args->dlogits->shape[0]; row++)
        row_backward(args, load_logits(rows, args->forward.logits, row), row);
    return NULL;
}
