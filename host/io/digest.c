#include "ffi/digest.h"

#include <errno.h>
#include <openssl/evp.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "host/runtime/host.h"

static int add_file(rille_host *host, EVP_MD_CTX *context, const char *path) {
    FILE *file = fopen(path, "rbe");
    if (!file)
        return host_fail(host, "cannot read %s: %s", path, strerror(errno));
    char block[1 << 16];
    bool added = true;
    while (added && !feof(file) && !ferror(file))
        added = EVP_DigestUpdate(context, block, fread(block, 1, sizeof block, file));
    int status = added && !ferror(file) ? 0 : host_fail(host, "cannot read %s: %s", path, strerror(errno));
    (void)fclose(file);
    return status;
}

int rille_digest(rille_host *host, unsigned char *digest, const char *algorithm, const char *start, size_t size,
                 const char *path) {
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    unsigned digest_size = 0;
    int status = 0;
    if (!context || !EVP_DigestInit(context, EVP_get_digestbyname(algorithm)) ||
        !EVP_DigestUpdate(context, start, size))
        status = host_fail(host, "OpenSSL cannot compute %s", algorithm);
    else if (path)
        status = add_file(host, context, path);
    if (status == 0 && !EVP_DigestFinal(context, digest, &digest_size))
        status = host_fail(host, "OpenSSL cannot compute %s", algorithm);
    EVP_MD_CTX_free(context);
    return status < 0 ? status : (int)digest_size;
}

int rille_base64(char *text, const char *bytes, int size) {
    return EVP_EncodeBlock((unsigned char *)text, (const unsigned char *)bytes, size);
}
