// Makes and destroys a host, with all its parts.
#include <dlfcn.h>
#include <lauxlib.h>
#include <luajit.h>
#include <lualib.h>
#include <stdlib.h>

#include "host/embed/modules.h"
#include "host/embed/shared_loop.h"
#include "host/runtime/host.h"
#include "host/tensor/allocator.h"
#include "host/tensor/gpu.h"

typedef struct {
    rille_host host; // first, so that freeing the host frees the whole
    allocator memory[RILLE_DEVICES];
} whole_host;

// If the program has a Lua of its own, our calls reach that one, and would crash.
static bool has_other_lua(void) {
    Dl_info common, own;
    return dladdr((void *)lua_gettop, &common) && dladdr((void *)luaJIT_setmode, &own) &&
           common.dli_fbase != own.dli_fbase;
}

rille_host *rille_host_create(void) {
    whole_host *whole = has_other_lua() ? NULL : calloc(1, sizeof *whole);
    if (!whole)
        return NULL;
    rille_host *host = &whole->host;
    host->memory = whole->memory;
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
    shared_loop_close(host);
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
