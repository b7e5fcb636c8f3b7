// Convolution on the CPU, by oneDNN 2 or 3. It is a kernel plug-in, so that only those who convolve load that library.
// It computes in f32, and oneDNN picks its code by the processor, so RILLE_ISA does not fix its bits.
#include <dnnl.h>
#include <dnnl_debug.h>
#include <omp.h>
#include <stdbool.h>

#include "rille_kernel.h"

#define SIGNATURE                                                                                                      \
    "y: inout f32[B, P, Q, O], x: f32[B, H, W, C], weight: f32[O, C, R, S], bias: f32[O], stride: integer,"            \
    " padding: integer"
typedef struct {
    const rille_view *y, *x, *weight, *bias;
    int64_t stride, padding;
} convolution_args;

#define TRY(call)                                                                                                      \
    do {                                                                                                               \
        dnnl_status_t status_ = (call);                                                                                \
        if (status_ != dnnl_success)                                                                                   \
            return status_;                                                                                            \
    } while (false)

enum { X, WEIGHT, BIAS, Y, GIVEN_WEIGHT, OPERANDS };

// What one call makes. oneDNN keeps the code that it generates in a cache of its own.
typedef struct {
    dnnl_engine_t engine;
    dnnl_stream_t stream;
    dnnl_memory_desc_t layouts[OPERANDS]; // structs in version 2, and handles in 3
    dnnl_memory_t memories[OPERANDS];
    dnnl_primitive_desc_t convolution_plan, reorder_plan;
    dnnl_primitive_t convolution, reorder;
} objects;

#if DNNL_VERSION_MAJOR >= 3
#define LAYOUT(made, operand) (made)->layouts[operand]
#define describe dnnl_memory_desc_create_with_tag
#define forget dnnl_memory_desc_destroy

static dnnl_status_t plan_convolution(objects *o, const dnnl_dims_t strides, const dnnl_dims_t padding) {
    return dnnl_convolution_forward_primitive_desc_create(
        &o->convolution_plan, o->engine, dnnl_forward_inference, dnnl_convolution_direct, LAYOUT(o, X),
        LAYOUT(o, WEIGHT), LAYOUT(o, BIAS), LAYOUT(o, Y), strides, NULL, padding, padding, NULL);
}
#else
#define LAYOUT(made, operand) (&(made)->layouts[operand])
#define describe dnnl_memory_desc_init_by_tag
#define forget(layout) (void)(layout)

static dnnl_status_t plan_convolution(objects *o, const dnnl_dims_t strides, const dnnl_dims_t padding) {
    dnnl_convolution_desc_t wanted;
    TRY(dnnl_convolution_forward_desc_init(&wanted, dnnl_forward_inference, dnnl_convolution_direct, LAYOUT(o, X),
                                           LAYOUT(o, WEIGHT), LAYOUT(o, BIAS), LAYOUT(o, Y), strides, padding,
                                           padding));
    return dnnl_primitive_desc_create(&o->convolution_plan, &wanted, NULL, o->engine, NULL);
}
#endif

// For one picture at a time: oneDNN picks its code by the sizes, and a picture's bits must not depend on its batch.
static dnnl_status_t plan(objects *o, const convolution_args *args) {
    const int64_t *x = args->x->shape, *y = args->y->shape, *weight = args->weight->shape;
    const dnnl_dims_t filters = {weight[0], weight[1], weight[2], weight[3]};
    TRY(dnnl_engine_create(&o->engine, dnnl_cpu, 0));
    TRY(dnnl_stream_create(&o->stream, o->engine, dnnl_stream_default_flags));
    TRY(describe(&o->layouts[X], 4, (dnnl_dims_t){1, x[3], x[1], x[2]}, dnnl_f32, dnnl_nhwc));
    TRY(describe(&o->layouts[Y], 4, (dnnl_dims_t){1, y[3], y[1], y[2]}, dnnl_f32, dnnl_nhwc));
    TRY(describe(&o->layouts[WEIGHT], 4, filters, dnnl_f32, dnnl_format_tag_any));
    TRY(describe(&o->layouts[GIVEN_WEIGHT], 4, filters, dnnl_f32, dnnl_oihw));
    TRY(describe(&o->layouts[BIAS], 1, filters, dnnl_f32, dnnl_x));
    TRY(plan_convolution(o, (dnnl_dims_t){args->stride, args->stride}, (dnnl_dims_t){args->padding, args->padding}));
    return dnnl_primitive_create(&o->convolution, o->convolution_plan);
}

// Copies the weight into the layout that the convolution has chosen.
static dnnl_status_t pack_weight(objects *o, rille_context *context, const rille_view *weight) {
    const __auto_type chosen = dnnl_primitive_desc_query_md(o->convolution_plan, dnnl_query_weights_md, 0);
    void *packed = context->workspace(context, dnnl_memory_desc_get_size(chosen));
    if (!packed)
        return dnnl_out_of_memory;
    TRY(dnnl_memory_create(&o->memories[WEIGHT], chosen, o->engine, packed));
    TRY(dnnl_memory_create(&o->memories[GIVEN_WEIGHT], LAYOUT(o, GIVEN_WEIGHT), o->engine, weight->data));
    TRY(dnnl_reorder_primitive_desc_create(&o->reorder_plan, LAYOUT(o, GIVEN_WEIGHT), o->engine, chosen, o->engine,
                                           NULL));
    TRY(dnnl_primitive_create(&o->reorder, o->reorder_plan));
    const dnnl_exec_arg_t operands[] = {{DNNL_ARG_FROM, o->memories[GIVEN_WEIGHT]}, {DNNL_ARG_TO, o->memories[WEIGHT]}};
    return dnnl_primitive_execute(o->reorder, o->stream, 2, operands);
}

static float *image_of(const rille_view *images, int64_t index) {
    return (float *)images->data + index * (images->count / images->shape[0]);
}

static dnnl_status_t convolve(objects *o, rille_context *context, const convolution_args *args) {
    TRY(plan(o, args));
    TRY(pack_weight(o, context, args->weight));
    TRY(dnnl_memory_create(&o->memories[X], LAYOUT(o, X), o->engine, args->x->data));
    TRY(dnnl_memory_create(&o->memories[Y], LAYOUT(o, Y), o->engine, args->y->data));
    TRY(dnnl_memory_create(&o->memories[BIAS], LAYOUT(o, BIAS), o->engine, args->bias->data));
    const dnnl_exec_arg_t operands[] = {{DNNL_ARG_SRC, o->memories[X]},
                                        {DNNL_ARG_WEIGHTS, o->memories[WEIGHT]},
                                        {DNNL_ARG_BIAS, o->memories[BIAS]},
                                        {DNNL_ARG_DST, o->memories[Y]}};
    for (int64_t i = 0; i < args->x->shape[0]; i++) {
        TRY(dnnl_memory_set_data_handle(o->memories[X], image_of(args->x, i)));
        TRY(dnnl_memory_set_data_handle(o->memories[Y], image_of(args->y, i)));
        TRY(dnnl_primitive_execute(o->convolution, o->stream, 4, operands));
        TRY(dnnl_stream_wait(o->stream));
    }
    return dnnl_success;
}

// Each of these calls takes NULL.
static void destroy(objects *o) {
    dnnl_primitive_destroy(o->convolution);
    dnnl_primitive_destroy(o->reorder);
    dnnl_primitive_desc_destroy(o->convolution_plan);
    dnnl_primitive_desc_destroy(o->reorder_plan);
    for (int i = 0; i < OPERANDS; i++) {
        dnnl_memory_destroy(o->memories[i]);
        forget(o->layouts[i]);
    }
    dnnl_stream_destroy(o->stream);
    dnnl_engine_destroy(o->engine);
}

static const char *convolution(rille_context *context, const void *arguments) {
    const convolution_args *args = arguments;
    if (args->y->count == 0)
        return NULL;
    objects made = {0};
    int threads = omp_get_max_threads();
    omp_set_num_threads(context->threads);
    dnnl_status_t status = convolve(&made, context, args);
    omp_set_num_threads(threads);
    destroy(&made);
    return status == dnnl_success ? NULL : dnnl_status2str(status);
}

static const rille_kernel_definition kernels[] = {{"onednn_convolution", SIGNATURE, .cpu = convolution}};
const rille_kernel_plugin rille_plugin = {RILLE_KERNEL_ABI, 1, kernels};
