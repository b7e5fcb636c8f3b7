// A kernel plug-in: y = cap · tanh(x / cap), which keeps logits within ±cap. softcap.lua says how to build and run it.
#include <math.h>

#include "rille_kernel.h"

// A body's arguments are those of its signature, in order, results last. They arrive checked and contiguous.
typedef struct {
    const rille_view *x;
    double cap;
    const rille_view *y;
} softcap_args;

static const char *softcap(rille_context *context, const void *arguments) {
    (void)context;
    const softcap_args *args = arguments;
    if (args->cap <= 0)
        return "cap must be above 0";
    const float *x = args->x->data;
    float *y = args->y->data;
    for (int64_t i = 0; i < args->x->count; i++)
        y[i] = (float)(args->cap * tanh(x[i] / args->cap));
    return NULL;
}

typedef struct {
    const rille_view *dy, *y;
    double cap;
    const rille_view *dx;
} softcap_backward_args;

static const char *softcap_backward(rille_context *context, const void *arguments) {
    (void)context;
    const softcap_backward_args *args = arguments;
    const float *dy = args->dy->data, *y = args->y->data;
    float *dx = args->dx->data;
    for (int64_t i = 0; i < args->y->count; i++) {
        double share = y[i] / args->cap;
        dx[i] = (float)(dy[i] * (1 - share * share));
    }
    return NULL;
}

static const rille_kernel_definition kernels[] = {
    {"softcap", "x: f32[...], cap: number -> y: f32[...]", .cpu = softcap},
    {"softcap_backward", "dy: f32[...], y: f32[...], cap: number -> dx: f32[...]", .cpu = softcap_backward},
};

const rille_kernel_plugin rille_plugin = {RILLE_KERNEL_ABI, sizeof kernels / sizeof *kernels, kernels};
