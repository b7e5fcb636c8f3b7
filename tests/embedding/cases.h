// A program of cases. With no argument it lists them; with a case's name and a scratch folder, it runs that case.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rille.h"

typedef struct {
    const char *name;
    void (*run)(rille_host *host, const char *folder);
} test_case;

#define CHECK(condition) check(condition, #condition, __LINE__, "")
#define OK(call) check((call) == RILLE_OK, #call, __LINE__, rille_host_error(host))
#define FAILS(call, status, text)                                                                                      \
    check((call) == (status) && strstr(rille_host_error(host), text), #call, __LINE__, rille_host_error(host))

static inline void check(int holds, const char *what, int line, const char *error) {
    if (!holds) {
        fprintf(stderr, "line %d: %s\n%s\n", line, what, error);
        _Exit(1);
    }
}

static inline double number_from(rille_host *host, const char *function) {
    rille_value result = {0};
    OK(rille_host_call(host, function, 0, NULL, &result));
    CHECK(result.kind == RILLE_NUMBER);
    return result.number;
}

// A case prints nothing but this program's last word, so the spec sees whatever the library prints, or if it exits.
static inline int run_cases(const test_case *cases, int argc, char **argv) {
    for (; cases->name; cases++) {
        if (argc < 3) {
            puts(cases->name);
        } else if (strcmp(argv[1], cases->name) == 0) {
            rille_host *host = rille_host_create();
            cases->run(host, argv[2]);
            rille_host_destroy(host);
            puts("done");
        }
    }
    return 0;
}
