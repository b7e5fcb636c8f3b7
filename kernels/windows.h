// Where the windows of `unfold` and `fold` lie in their pictures.
#pragma once

#include "kernels/element.h"

typedef struct {
    int64_t height, width, channels; // of a picture
    int64_t rows, columns;           // of a window
    int64_t down, across;            // the windows of a picture
    int64_t first, count, stride, padding;
} window_grid;

PORTABLE int64_t windows_along(int64_t size, int64_t window, int64_t stride, int64_t padding) {
    return (size + 2 * padding - window) / stride + 1;
}

PORTABLE window_grid window_grid_of(const unfold_args *args) {
    const int64_t *image = args->pictures->shape, *window = args->windows->shape;
    int64_t down = windows_along(image[1], window[1], args->stride, args->padding);
    int64_t across = windows_along(image[2], window[2], args->stride, args->padding);
    window_grid grid = {image[1], image[2],    image[3],  window[1],    window[2],    down,
                        across,   args->first, window[0], args->stride, args->padding};
    return grid;
}

// The pixel, counted through all pictures, at a place in window `first` + n; -1 in the padding.
PORTABLE int64_t pixel_in_window(const window_grid *g, int64_t n, int64_t row, int64_t column) {
    int64_t window = g->first + n, line = window / g->across;
    int64_t y = line % g->down * g->stride + row - g->padding;
    int64_t x = window % g->across * g->stride + column - g->padding;
    return y < 0 || y >= g->height || x < 0 || x >= g->width ? -1 : (line / g->down * g->height + y) * g->width + x;
}

// The inverse: the n of the window that has a pixel at that place; -1 if it is none of the `count`.
PORTABLE int64_t window_with_pixel(const window_grid *g, int64_t pixel, int64_t row, int64_t column) {
    int64_t line = pixel / g->width, y = line % g->height + g->padding - row;
    int64_t x = pixel % g->width + g->padding - column;
    if (y < 0 || x < 0 || y % g->stride || x % g->stride || y / g->stride >= g->down || x / g->stride >= g->across)
        return -1;
    int64_t n = (line / g->height * g->down + y / g->stride) * g->across + x / g->stride - g->first;
    return n >= 0 && n < g->count ? n : -1;
}
