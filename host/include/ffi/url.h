// URLs, read by the parser that libcurl also uses to fetch them.
#pragma once

#include "ffi/runtime.h"

// A part that the URL lacks is NULL. `port` is as written; `effective_port` is the scheme's own if none is.
typedef struct {
    char *scheme, *user, *password, *host, *port, *effective_port, *path, *query, *fragment;
} rille_url;

// False if `text` is not a well-formed URL. Otherwise the parts must be given to rille_url_free.
bool rille_url_parse(rille_url *parts, const char *text);
void rille_url_free(rille_url *parts);

// Percent-encodes all but letters, digits and "-._~". `escaped` needs room for 3 * size + 1. Returns its length.
int rille_url_escape(rille_host *host, char *escaped, const char *text, int size);
