#include "kernels/windows.h"
#include "kernels/reference/reference.h"

// The offset in the pictures of an element of the windows; -1 in the padding.
static int64_t source_of(const window_grid *g, int64_t element) {
    int64_t place = element / g->channels;
    int64_t pixel = pixel_in_window(g, place / g->columns / g->rows, place / g->columns % g->rows, place % g->columns);
    return pixel < 0 ? -1 : pixel * g->channels + element % g->channels;
}

REFERENCE(unfold) {
    const window_grid grid = window_grid_of(args);
    for (int64_t i = 0; i < args->windows->count; i++)
        set(args->windows, i, source_of(&grid, i) < 0 ? 0 : get(args->pictures, source_of(&grid, i)));
    return NULL;
}

REFERENCE(fold) {
    const window_grid grid = window_grid_of(args);
    for (int64_t i = 0; i < args->windows->count; i++) {
        int64_t source = source_of(&grid, i);
        if (source >= 0)
            set(args->pictures, source, get(args->pictures, source) + get(args->windows, i));
    }
    return NULL;
}
