// The calls of rille.h that lua/rille/tools/embed answers, and the two look-ups for callbacks.
#include <ctype.h>
#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "ffi/data.h"
#include "host/embed/entry.h"

int rille_host_eval(rille_host *host, const char *code) {
    return embed_enter(host, "eval", "s", code);
}

int rille_host_call(rille_host *host, const char *function, int count, const rille_value *arguments,
                    rille_value *result) {
    return embed_enter(host, "call", "sipp", function, count, arguments, result);
}

int rille_host_run(rille_host *host, const char *recipe, const char *const *options) {
    return embed_enter(host, "run", "sp", recipe, options);
}

int rille_host_start(rille_host *host, const char *name, const char *recipe, const char *const *options) {
    return embed_enter(host, "start", "ssp", name, recipe, options);
}

int rille_host_status(rille_host *host, const char *name) {
    return embed_enter(host, "status", "s", name);
}

int rille_host_cancel(rille_host *host, const char *name) {
    return embed_enter(host, "cancel", "s", name);
}

int rille_host_wait(rille_host *host, const char *name) {
    return embed_enter(host, "wait", "s", name);
}

int rille_host_poll(rille_host *host, double seconds) {
    return embed_enter(host, "poll", "d", seconds);
}

int rille_host_on_metrics(rille_host *host, rille_metrics_callback callback, void *user_data) {
    return embed_enter(host, "on_metrics", "pp", (void *)callback, user_data);
}

int rille_host_on_message(rille_host *host, rille_message_callback callback, void *user_data) {
    return embed_enter(host, "on_message", "pp", (void *)callback, user_data);
}

int rille_host_add_function(rille_host *host, const char *name, rille_function function, void *user_data) {
    return embed_enter(host, "add_function", "spp", name, (void *)function, user_data);
}

int rille_host_add_reward(rille_host *host, const char *name, rille_reward reward, void *user_data) {
    return embed_enter(host, "add_reward", "spp", name, (void *)reward, user_data);
}

int rille_host_add_env(rille_host *host, const char *name, const rille_env_definition *definition) {
    return embed_enter(host, "add_env", "sp", name, definition);
}

int rille_host_lend(rille_host *host, const char *name, const rille_buffer *buffer, void (*release)(void *owner),
                    void *owner) {
    return embed_enter(host, "lend", "sppp", name, buffer, (void *)release, owner);
}

int rille_host_remove(rille_host *host, const char *name) {
    return embed_enter(host, "remove", "s", name);
}

double rille_metrics_get(const rille_metrics *metrics, const char *name) {
    for (int i = 0; metrics && name && i < metrics->count; i++) {
        if (strcmp(metrics->names[i], name) == 0)
            return metrics->values[i];
    }
    return NAN;
}

enum { NAME_BYTES = 1024 };

// A column's name as formats/data/names.lua compares it: with no case and no outer spaces. The result is in `buffer`.
static const char *loosely(char buffer[NAME_BYTES + 1], const char *name) {
    size_t size = rille_data_fold(buffer, NAME_BYTES, name, strlen(name));
    while (size > 0 && isspace((unsigned char)buffer[size - 1]))
        size--;
    buffer[size] = '\0';
    return buffer + strspn(buffer, " \t\n\v\f\r");
}

const char *rille_sample_column(const rille_sample *sample, const char *name) {
    if (!sample || !name)
        return NULL;
    for (int i = 0; i < sample->column_count; i++) {
        if (strcmp(sample->column_names[i], name) == 0)
            return sample->column_values[i];
    }
    char wanted_buffer[NAME_BYTES + 1], buffer[NAME_BYTES + 1];
    const char *wanted = loosely(wanted_buffer, name), *found = NULL;
    for (int i = 0; *wanted && i < sample->column_count; i++) {
        if (strcmp(loosely(buffer, sample->column_names[i]), wanted) != 0)
            continue;
        if (found)
            return NULL;
        found = sample->column_values[i];
    }
    return found;
}
