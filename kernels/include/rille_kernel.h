// What a kernel sees: views of memory, a context, and nothing of Lua. Kernel plug-ins include this file alone.
// docs/lua.md shows a plug-in. Lua's FFI reads this file too, so it holds plain declarations.
#ifndef RILLE_KERNEL_H
#define RILLE_KERNEL_H

#include <stddef.h>
#include <stdint.h>

enum { RILLE_KERNEL_ABI = 1, RILLE_MAX_RANK = 8 };

typedef enum { RILLE_F32, RILLE_BF16, RILLE_I32, RILLE_I64, RILLE_U8, RILLE_BOOL } rille_dtype;

// Valid until the kernel returns. Strides count elements.
typedef struct {
    void *data;
    rille_dtype dtype;
    int rank;
    int64_t count;
    int64_t shape[RILLE_MAX_RANK];
    int64_t strides[RILLE_MAX_RANK];
} rille_view;

// A body gets one of these for each name in its signature, results last. All members are 8 bytes wide, so the body
// may read the array as a struct with the same members in order. A tensor that was left out is NULL.
typedef union {
    const rille_view *view;
    double number;
    int64_t integer;
} rille_argument;

typedef struct rille_context {
    // How many the body may use.
    int threads;
    // The device's stream; NULL on the CPU.
    void *stream;
    // Scratch memory on the device, aligned to 64 bytes, valid until the next call of this function or the end of
    // the kernel. NULL when memory runs out. Call it from the thread that called the body.
    void *(*workspace)(struct rille_context *context, size_t bytes);
    // Private to Rille's own GPU bodies.
    void *device;
} rille_context;

// Returns NULL, or a message in static storage that says what went wrong.
typedef const char *(*rille_kernel_body)(rille_context *context, const void *arguments);

// A signature has the arguments before `->` and the results after it, 32 at most in all:
//
//     x: T[..., D], weight: T[D], eps: number -> y: T[..., D], rstd: f32[...]
//     out: inout any[A, R, B], index: strided i32[A, N, B] < R, x: rows any[A, N, B], mode: set|add
//
//     number             a finite number, which the body gets as a double; `number?` may be nil, and is then 0
//     integer, boolean   as an int64_t; `integer?` and `boolean?` may be nil, and are then 0
//     set|add            one of these strings, as its place from 0 in an int64_t
//     f32[N, 4]          a tensor of that dtype and rank; `f32[N, 4]?` may be nil
//     T, U, V; E; any    as a dtype: f32 or bf16; any dtype; any dtype. A letter means the same wherever it stands
//     N, ...             a capital is a size, and a first `...` any leading sizes, the same wherever they stand
//     i32[N] < V         every element is from 0 to V - 1
//     inout              the body writes to it. Nothing checks whether it overlaps another argument
//     rows; strided      only the last dimension need be contiguous; any strides, even the 0 of a broadcast
//
// Any other tensor reaches the body contiguous: it is copied if need be, or refused if it is `inout`. A result is a new
// contiguous tensor, undefined until the body writes it, whose dtype and shape must follow from the required arguments.
typedef struct {
    const char *name;
    const char *signature;
    // Any of these may be NULL. On the CPU, `cpu` runs if it is there, and else `reference`. A `cuda` body runs on the
    // host, with views of device memory, and launches its kernels on the context's stream. It may be captured in a
    // graph, so it must neither wait nor allocate, and it must check the bounds of its indices itself.
    rille_kernel_body reference, cpu, cuda;
} rille_kernel_definition;

// A plug-in exports one of these under the name `rille_plugin`.
typedef struct {
    int abi;
    int count;
    const rille_kernel_definition *kernels;
} rille_kernel_plugin;

#endif
