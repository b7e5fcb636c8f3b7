// Data files that were compressed with gzip.
#include <limits.h>
#include <stdlib.h>
#include <zlib.h>

#include "host/io/data.h"
#include "host/runtime/host.h"

enum { GZIP_ONLY = 16 };

// A file may be several that were joined, each with its own header.
static int append_inflated(rille_host *host, rille_data *data, z_stream *stream, const Bytef *end) {
    for (int status = Z_OK; status != Z_STREAM_END || stream->next_in != end;) {
        char buffer[65536];
        if (status == Z_STREAM_END)
            inflateReset(stream);
        stream->avail_in = end - stream->next_in < INT_MAX ? (uInt)(end - stream->next_in) : INT_MAX;
        stream->next_out = (Bytef *)buffer;
        stream->avail_out = sizeof buffer;
        status = inflate(stream, Z_NO_FLUSH);
        if (status != Z_OK && status != Z_STREAM_END)
            return host_fail(host, "%s is a damaged gzip file (%s)", data->name,
                             stream->msg ? stream->msg : "it was cut short");
        if (rille_data_append(host, data, buffer, sizeof buffer - stream->avail_out) < 0)
            return -1;
    }
    return 0;
}

int rille_data_gunzip(rille_host *host, rille_data *data) {
    Bytef *bytes = (Bytef *)data->text, *end = bytes + data->size;
    z_stream stream = {.next_in = bytes};
    if (inflateInit2(&stream, MAX_WBITS + GZIP_ONLY) != Z_OK)
        return host_fail(host, "%s: out of memory", data->name);
    data->text = NULL;
    data->size = data->text_capacity = 0;
    int status = append_inflated(host, data, &stream, end);
    inflateEnd(&stream);
    free(bytes);
    return status;
}
