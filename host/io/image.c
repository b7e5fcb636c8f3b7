#include "ffi/image.h"

#include <png.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>

// It needs stdio.h first.
#include <jpeglib.h>

#include "host/runtime/host.h"

int64_t rille_image_png(rille_host *host, const rille_pixels *source, void **bytes) {
    png_image image = {.version = PNG_IMAGE_VERSION,
                       .width = (png_uint_32)source->width,
                       .height = (png_uint_32)source->height,
                       .format = source->channels == 1 ? PNG_FORMAT_GRAY : PNG_FORMAT_RGB};
    png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
    *bytes = malloc(size);
    if (!*bytes)
        return host_fail(host, "out of memory");
    if (!png_image_write_to_memory(&image, *bytes, &size, 0, source->pixels, 0, NULL))
        return host_fail(host, "libpng: %s", image.message);
    return (int64_t)size;
}

// libjpeg's own handler would end the process.
typedef struct {
    struct jpeg_error_mgr errors;
    jmp_buf way_out;
} jpeg_guard;

static void leave_jpeg(j_common_ptr state) {
    longjmp(((jpeg_guard *)state->err)->way_out, 1);
}

static void compress_rows(struct jpeg_compress_struct *state, const rille_pixels *source, int quality, FILE *to) {
    jpeg_create_compress(state);
    jpeg_stdio_dest(state, to);
    state->image_width = (JDIMENSION)source->width;
    state->image_height = (JDIMENSION)source->height;
    state->input_components = source->channels;
    state->in_color_space = source->channels == 1 ? JCS_GRAYSCALE : JCS_RGB;
    jpeg_set_defaults(state);
    jpeg_set_quality(state, quality, TRUE);
    jpeg_start_compress(state, TRUE);
    for (int64_t y = 0; y < source->height; y++) {
        JSAMPROW row = (JSAMPROW)source->pixels + y * source->width * source->channels;
        jpeg_write_scanlines(state, &row, 1);
    }
    jpeg_finish_compress(state);
}

static int write_jpeg(rille_host *host, const rille_pixels *source, int quality, FILE *to) {
    jpeg_guard guard;
    struct jpeg_compress_struct state = {.err = jpeg_std_error(&guard.errors)};
    guard.errors.error_exit = leave_jpeg;
    if (setjmp(guard.way_out)) {
        char message[JMSG_LENGTH_MAX];
        guard.errors.format_message((j_common_ptr)&state, message);
        jpeg_destroy_compress(&state);
        return host_fail(host, "libjpeg: %s", message);
    }
    compress_rows(&state, source, quality, to);
    jpeg_destroy_compress(&state);
    return 0;
}

// Through a stream, since jpeg_mem_dest loses its buffer when compression fails.
int64_t rille_image_jpeg(rille_host *host, const rille_pixels *source, int quality, void **bytes) {
    size_t size = 0;
    FILE *stream = open_memstream((char **)bytes, &size);
    if (!stream)
        return host_fail(host, "out of memory");
    int status = write_jpeg(host, source, quality, stream);
    if (fclose(stream) != 0 && status == 0)
        return host_fail(host, "out of memory");
    return status < 0 ? status : (int64_t)size;
}

void rille_image_free(void *bytes) {
    free(bytes);
}
