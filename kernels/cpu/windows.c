#include "kernels/windows.h"
#include "kernels/cpu/cpu.h"

CPU_BODY(unfold) {
    const window_grid g = window_grid_of(args);
    const size_t bytes = (size_t)(g.channels * dtype_size(args->windows->dtype));
#pragma omp parallel for num_threads(team_size(context, args->windows->count))
    for (int64_t n = 0; n < g.count; n++) {
        char *to = element_address(args->windows, n * g.rows * g.columns * g.channels);
        for (int64_t row = 0; row < g.rows; row++) {
            for (int64_t column = 0; column < g.columns; column++, to += bytes) {
                int64_t pixel = pixel_in_window(&g, n, row, column);
                if (pixel < 0)
                    memset(to, 0, bytes);
                else
                    memcpy(to, element_address(args->pictures, pixel * g.channels), bytes);
            }
        }
    }
    return NULL;
}

// Each pixel collects its own terms, so threads share no sum.
CPU_BODY(fold) {
    const window_grid g = window_grid_of(args);
#pragma omp parallel for num_threads(team_size(context, args->windows->count))
    for (int64_t pixel = 0; pixel < args->pictures->shape[0] * g.height * g.width; pixel++) {
        for (int64_t place = g.rows * g.columns - 1; place >= 0; place--) {
            int64_t n = window_with_pixel(&g, pixel, place / g.columns, place % g.columns);
            int64_t from = (n * g.rows * g.columns + place) * g.channels, to = pixel * g.channels;
            for (int64_t i = 0, left = g.channels; n >= 0 && left > 0; i += LANES, left -= LANES)
                vec_store(args->pictures, to + i, left,
                          vec_load(args->pictures, to + i, left) + vec_load(args->windows, from + i, left));
        }
    }
    return NULL;
}
