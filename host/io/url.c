#include <curl/curl.h>
#include <stdbool.h>
#include <string.h>

#include "host/runtime/host.h"

#include "ffi/url.h"

static char *part_of(CURLU *url, CURLUPart which, unsigned flags) {
    char *part = NULL;
    return curl_url_get(url, which, &part, flags) == CURLUE_OK ? part : NULL;
}

bool rille_url_parse(rille_url *parts, const char *text) {
    CURLU *url = curl_url();
    bool is_url = url && curl_url_set(url, CURLUPART_URL, text, 0) == CURLUE_OK;
    if (is_url) {
        *parts = (rille_url){
            .scheme = part_of(url, CURLUPART_SCHEME, 0),
            .user = part_of(url, CURLUPART_USER, 0),
            .password = part_of(url, CURLUPART_PASSWORD, 0),
            .host = part_of(url, CURLUPART_HOST, 0),
            .port = part_of(url, CURLUPART_PORT, 0),
            .effective_port = part_of(url, CURLUPART_PORT, CURLU_DEFAULT_PORT),
            .path = part_of(url, CURLUPART_PATH, 0),
            .query = part_of(url, CURLUPART_QUERY, 0),
            .fragment = part_of(url, CURLUPART_FRAGMENT, 0),
        };
    }
    curl_url_cleanup(url);
    return is_url;
}

void rille_url_free(rille_url *parts) {
    char *all[] = {parts->scheme,         parts->user, parts->password, parts->host,    parts->port,
                   parts->effective_port, parts->path, parts->query,    parts->fragment};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++)
        curl_free(all[i]);
}

int rille_url_escape(rille_host *host, char *escaped, const char *text, int size) {
    char *result = curl_easy_escape(NULL, text, size);
    if (!result)
        return host_fail(host, "out of memory");
    size_t length = strlen(result);
    memcpy(escaped, result, length + 1);
    curl_free(result);
    return (int)length;
}
