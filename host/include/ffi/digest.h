// Hashes and base64, by OpenSSL.
#pragma once

#include "ffi/runtime.h"

enum { RILLE_DIGEST_MAX_BYTES = 64 };

// Hashes `start`, and then the file at `path` unless that is NULL. Returns the digest's size.
int rille_digest(rille_host *host, unsigned char *digest, const char *algorithm, const char *start, size_t size,
                 const char *path);

// Writes 4 characters for every 3 bytes or fewer, and a NUL. Returns the number of characters.
int rille_base64(char *text, const char *bytes, int size);
