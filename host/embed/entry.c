#include "host/embed/entry.h"

#include <fenv.h>
#include <lauxlib.h>
#include <locale.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>

#include "host/runtime/host.h"

// What the application's thread had before a call. Its rounding mode or locale would change results, and a closed pipe
// or a limit on files' size must be a failed write, with no handler installed for it.
typedef struct {
    fenv_t arithmetic;
    locale_t locale, plain_locale;
    sigset_t mask, newly_blocked;
} thread_settings;

static void take_over_thread(thread_settings *before) {
    fegetenv(&before->arithmetic);
    fesetenv(FE_DFL_ENV);
    before->plain_locale = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    before->locale = uselocale(before->plain_locale);

    const int of_failed_writes[] = {SIGPIPE, SIGXFSZ};
    pthread_sigmask(SIG_BLOCK, NULL, &before->mask);
    sigemptyset(&before->newly_blocked);
    for (int i = 0; i < 2; i++) {
        if (!sigismember(&before->mask, of_failed_writes[i]))
            sigaddset(&before->newly_blocked, of_failed_writes[i]);
    }
    pthread_sigmask(SIG_BLOCK, &before->newly_blocked, NULL);
}

static void give_thread_back(const thread_settings *before) {
    while (sigtimedwait(&before->newly_blocked, NULL, &(struct timespec){0}) > 0) {
    }
    pthread_sigmask(SIG_SETMASK, &before->mask, NULL);
    uselocale(before->locale);
    if (before->plain_locale)
        freelocale(before->plain_locale);
    fesetenv(&before->arithmetic);
}

typedef struct {
    rille_host *host;
    const char *method, *kinds;
    va_list arguments;
    int status;
} entry;

// NOLINTBEGIN(clang-analyzer-valist.Uninitialized): embed_enter has started the list
static void push_argument(lua_State *lua, char kind, va_list *arguments) {
    if (kind == 'i') {
        lua_pushinteger(lua, va_arg(*arguments, int));
    } else if (kind == 'd') {
        lua_pushnumber(lua, va_arg(*arguments, double));
    } else {
        void *pointer = va_arg(*arguments, void *);
        if (pointer && kind == 'p')
            lua_pushlightuserdata(lua, pointer);
        else
            lua_pushstring(lua, pointer);
    }
}
// NOLINTEND(clang-analyzer-valist.Uninitialized)

static int call_method(lua_State *lua) {
    entry *call = lua_touserdata(lua, 1);
    lua_getglobal(lua, "require");
    lua_pushliteral(lua, "rille.tools.embed");
    lua_call(lua, 1, 1);
    lua_pushstring(lua, call->method);
    for (const char *kind = call->kinds; *kind; kind++)
        push_argument(lua, *kind, &call->arguments);
    lua_call(lua, lua_gettop(lua) - 2, 2);
    call->status = (int)lua_tointeger(lua, -2);
    if (lua_isstring(lua, -1))
        host_fail(call->host, "%s", lua_tostring(lua, -1));
    return 0;
}

bool embed_refuses(rille_host *host) {
    if (!host)
        return true;
    if (host->is_busy)
        host_fail(host, "a callback cannot call into its own host, but for rille_host_interrupt");
    return host->is_busy;
}

// Waking the host's loop makes its descriptor readable.
void embed_request_turn(rille_host *host) {
    if (host->watcher) {
        uv_ref(host->watcher);
        rille_host_wake(host);
    }
}

int embed_enter(rille_host *host, const char *method, const char *kinds, ...) {
    if (embed_refuses(host))
        return RILLE_USAGE;
    entry call = {.host = host, .method = method, .kinds = kinds, .status = RILLE_FAILED};
    thread_settings before;
    take_over_thread(&before);
    host->is_busy = true;
    va_start(call.arguments, kinds);
    if (lua_cpcall(host->lua, call_method, &call) != 0)
        host_fail(host, "%s", lua_isstring(host->lua, -1) ? lua_tostring(host->lua, -1) : "an error with no message");
    va_end(call.arguments);
    lua_settop(host->lua, 0);
    host->is_busy = false;
    give_thread_back(&before);
    embed_request_turn(host);
    return call.status;
}

typedef struct {
    int count;
    char *const *arguments;
    int status;
} command;

static int run_command(lua_State *lua) {
    command *given = lua_touserdata(lua, 1);
    luaL_loadstring(lua, "return require('rille.tools.cli').main(...)");
    lua_newtable(lua);
    for (int i = 1; i < given->count; i++) {
        lua_pushstring(lua, given->arguments[i]);
        lua_rawseti(lua, -2, i);
    }
    lua_call(lua, 1, 1);
    given->status = (int)lua_tointeger(lua, -1);
    return 0;
}

int rille_host_command(rille_host *host, int argc, char *const *argv) {
    if (embed_refuses(host))
        return RILLE_USAGE;
    if (argc > 0 && !argv) {
        host_fail(host, "argv is NULL");
        return RILLE_USAGE;
    }
    command given = {.count = argc, .arguments = argv, .status = RILLE_FAILED};
    host->is_busy = true;
    if (lua_cpcall(host->lua, run_command, &given) != 0)
        fprintf(stderr, "rille: %s\n", lua_tostring(host->lua, -1));
    lua_settop(host->lua, 0);
    host_fail(host, "the command has printed why it ended with status %d", given.status);
    host->is_busy = false;
    rille_interrupt_clear(host);
    embed_request_turn(host);
    return given.status;
}
