#include "ffi/tensor_file.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "host/runtime/host.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "safetensors are little-endian");

static int read_exactly(rille_host *host, char *data, int64_t bytes, int descriptor, int64_t offset) {
    for (int64_t done = 0; done < bytes;) {
        ssize_t got = pread(descriptor, data + done, (size_t)(bytes - done), offset + done);
        if (got == 0)
            return host_fail(host, "the file ends too soon");
        if (got < 0 && errno != EINTR)
            return host_fail(host, "%s", strerror(errno));
        done += got < 0 ? 0 : got;
    }
    return 0;
}

static float f16_to_float(uint16_t half) {
    int exponent = half >> 10 & 31, fraction = half & 1023;
    float size = (float)fraction * 0x1p-24F;
    if (exponent == 31)
        size = fraction ? NAN : INFINITY;
    else if (exponent > 0)
        size = (0x1p-14F + size) * (float)(1 << (exponent - 1));
    return half >> 15 ? -size : size;
}

int rille_file_read(rille_host *host, void *data, int64_t bytes, int descriptor, int64_t offset,
                    rille_stored_form form) {
    if (form == RILLE_STORED_AS_IS)
        return read_exactly(host, data, bytes, descriptor, offset);
    enum { CHUNK = 4096 };
    union {
        uint16_t halves[CHUNK];
        double doubles[CHUNK];
    } stored = {{0}};
    int64_t count = bytes / 4, size = form == RILLE_STORED_F16 ? 2 : 8;
    for (int64_t first = 0; first < count; first += CHUNK) {
        int64_t some = count - first < CHUNK ? count - first : CHUNK;
        if (read_exactly(host, (char *)&stored, some * size, descriptor, offset + first * size) != 0)
            return -1;
        float *values = (float *)data + first;
        for (int64_t i = 0; i < some; i++)
            values[i] = form == RILLE_STORED_F16 ? f16_to_float(stored.halves[i]) : (float)stored.doubles[i];
    }
    return 0;
}

typedef struct {
    char *start;
    size_t bytes;
} mapping;

static void unmap(void *owner) {
    mapping *map = owner;
    munmap(map->start, map->bytes);
    free(map);
}

rille_storage *rille_file_map(rille_host *host, int64_t bytes, int descriptor) {
    mapping made = {mmap(NULL, (size_t)bytes, PROT_READ, MAP_PRIVATE, descriptor, 0), (size_t)bytes};
    if (made.start == MAP_FAILED) {
        host_fail(host, "%s", strerror(errno));
        return NULL;
    }
    mapping *map = malloc(sizeof *map);
    rille_storage *storage = map ? rille_storage_lend(made.start, unmap, map) : NULL;
    if (!storage) {
        munmap(made.start, made.bytes);
        free(map);
        host_fail(host, "out of memory");
        return NULL;
    }
    *map = made;
    return storage;
}

int rille_file_write(rille_host *host, int descriptor, const void *data, int64_t bytes) {
    for (int64_t done = 0; done < bytes;) {
        ssize_t put = write(descriptor, (const char *)data + done, (size_t)(bytes - done));
        if (put < 0 && errno != EINTR)
            return host_fail(host, "%s", strerror(errno));
        done += put < 0 ? 0 : put;
    }
    return 0;
}
