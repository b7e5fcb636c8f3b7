#include "host/runtime/host.h"

#include <dlfcn.h>
#include <lauxlib.h>
#include <luajit.h>
#include <lualib.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "host/embed/entry.h"
#include "host/embed/shared_loop.h"
#include "host/runtime/modules.h"
#include "rille.h"

const char *rille_version(void) {
    return RILLE_VERSION;
}

int host_fail(rille_host *host, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(host->error, sizeof host->error, format, values);
    va_end(values);
    return -1;
}

const char *rille_host_error(const rille_host *host) {
    return host ? host->error : "the host is NULL; check what rille_host_create has returned";
}

int rille_host_interrupt(rille_host *host) {
    if (!host)
        return -1;
    int pending = atomic_fetch_add(&host->interrupts, 1) + 1;
    uv_async_send(&host->wake);
    return pending;
}

void rille_host_wake(void *host) {
    uv_async_send(&((rille_host *)host)->wake);
}

int rille_interrupt_pending(rille_host *host) {
    return atomic_load(&host->interrupts);
}

void rille_interrupt_clear(rille_host *host) {
    atomic_store(&host->interrupts, 0);
}

// If the program has a Lua of its own, our calls reach that one, and would crash.
static bool has_other_lua(void) {
    Dl_info common, own;
    return dladdr((void *)lua_gettop, &common) && dladdr((void *)luaJIT_setmode, &own) &&
           common.dli_fbase != own.dli_fbase;
}

rille_host *rille_host_create(void) {
    rille_host *host = has_other_lua() ? NULL : calloc(1, sizeof *host);
    if (!host)
        return NULL;
    if (uv_loop_init(&host->loop) != 0) {
        free(host);
        return NULL;
    }
    allocator_init(&host->memory[RILLE_CPU]);
    // The handle only wakes a sleeping loop; it must not keep the loop alive.
    uv_async_init(&host->loop, &host->wake, NULL);
    uv_unref((uv_handle_t *)&host->wake);

    host->lua = luaL_newstate();
    if (host->lua)
        luaL_openlibs(host->lua);
    if (!host->lua || lua_cpcall(host->lua, modules_install, host) != 0) {
        rille_host_destroy(host);
        return NULL;
    }
    return host;
}

// Lua's handles close through luv, which then releases their callbacks. `uv.walk` sees only those by now.
static const char close_lua_handles[] = "local uv = package.loaded.luv\n"
                                        "if uv then\n"
                                        "  uv.walk(function(h) if not h:is_closing() then h:close() end end)\n"
                                        "end";

void rille_host_destroy(rille_host *host) {
    if (!host)
        return;
    host->is_busy = true;
    shared_loop_close(host->shared_loop);
    gpu_finish(&host->gpu);
    uv_close((uv_handle_t *)&host->wake, NULL);
    uv_run(&host->loop, UV_RUN_NOWAIT);
    if (host->lua) {
        (void)luaL_dostring(host->lua, close_lua_handles);
        uv_run(&host->loop, UV_RUN_DEFAULT);
        lua_close(host->lua);
    }
    for (int device = 0; device < RILLE_DEVICES; device++)
        allocator_trim(&host->memory[device]);
    gpu_close(&host->gpu);
    uv_loop_close(&host->loop);
    free(host);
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
    shared_loop_wake(host->shared_loop);
    return given.status;
}
