// Image files, by libpng and libjpeg.
#pragma once

#include <stdint.h>

#include "ffi/runtime.h"

// Rows of pixels with 1 channel, or with 3: red, green and blue.
typedef struct {
    const uint8_t *pixels;
    int height, width, channels;
} rille_pixels;

// Each returns the file's size, and leaves its bytes for the caller to `rille_image_free`, also after a failure.
int64_t rille_image_png(rille_host *host, const rille_pixels *source, void **bytes);
int64_t rille_image_jpeg(rille_host *host, const rille_pixels *source, int quality, void **bytes);
void rille_image_free(void *bytes);
