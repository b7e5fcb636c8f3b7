// A thread takes a pack of one pixel's channels.
#include "kernels/cuda/packs.cuh"
#include "kernels/windows.h"

namespace {

struct Windows {
    Floats windows, pictures;
    window_grid grid;
    int64_t packs, threads; // the first for each pixel
};

__global__ void __launch_bounds__(THREADS) copy_windows(const __grid_constant__ Windows p) {
    if (grid_thread() >= p.threads)
        return;
    const window_grid &g = p.grid;
    int64_t place = grid_thread() / p.packs, at = grid_thread() % p.packs * PACK, line = place / g.columns;
    int64_t pixel = pixel_in_window(&g, line / g.rows, line % g.rows, place % g.columns);
    float values[PACK] = {};
    if (pixel >= 0)
        p.pictures.read(values, pixel * g.channels + at, g.channels - at);
    p.windows.write(place * g.channels + at, g.channels - at, values);
}

// Each pixel collects its own terms, so threads share no sum.
__global__ void __launch_bounds__(THREADS) add_windows(const __grid_constant__ Windows p) {
    if (grid_thread() >= p.threads)
        return;
    const window_grid &g = p.grid;
    int64_t pixel = grid_thread() / p.packs, at = grid_thread() % p.packs * PACK, left = g.channels - at;
    float sums[PACK], terms[PACK];
    p.pictures.read(sums, pixel * g.channels + at, left);
    for (int64_t place = g.rows * g.columns - 1; place >= 0; place--) {
        int64_t n = window_with_pixel(&g, pixel, place / g.columns, place % g.columns);
        if (n < 0)
            continue;
        p.windows.read(terms, (n * g.rows * g.columns + place) * g.channels + at, left);
        UNROLL
        for (int i = 0; i < PACK; i++)
            sums[i] += terms[i];
    }
    p.pictures.write(pixel * g.channels + at, left, sums);
}

const char *for_pixels_of(rille_context *context, tensor written, void (*kernel)(Windows), const unfold_args *args) {
    int64_t packs = ceil_div(last_size(written), PACK);
    int64_t threads = written->shape[0] * written->shape[1] * written->shape[2] * packs;
    return launch(context, kernel, thread_for_each(threads),
                  {args->windows, args->pictures, window_grid_of(args), packs, threads});
}

} // namespace

CUDA_BODY(unfold) {
    return for_pixels_of(context, args->windows, copy_windows, args);
}

CUDA_BODY(fold) {
    return for_pixels_of(context, args->pictures, add_windows, args);
}
