#include "host/embed/modules.h"

#include <dlfcn.h>
#include <lauxlib.h>
#include <limits.h>
#include <luv/luv.h>
#include <stdlib.h>
#include <string.h>

#include "host/io/json_module.h"
#include "host/runtime/embedded.h"
#include "host/runtime/host.h"
#include "rille.h"

int luaopen_lpeg(lua_State *lua);

static const luaL_Reg c_modules[] = {
    {"lpeg", luaopen_lpeg},
    {"luv", luaopen_luv},
    {"rille.base.json.parse", luaopen_json_parse},
    {NULL, NULL},
};

static const char *embedded_text(const char *path) {
    for (const embedded_file *file = embedded_files; file->path; file++) {
        if (strcmp(file->path, path) == 0)
            return file->text;
    }
    return NULL;
}

static int search_embedded(lua_State *lua) {
    const char *stem = luaL_gsub(lua, luaL_checkstring(lua, 1), ".", "/");
    const char *patterns[] = {"lua/%s.lua", "lua/%s/init.lua"};
    for (int i = 0; i < 2; i++) {
        const char *path = lua_pushfstring(lua, patterns[i], stem);
        const char *text = embedded_text(path);
        if (!text)
            continue;
        // rille.errors tells our frames from the user's by this prefix.
        if (luaL_loadbuffer(lua, text, strlen(text), lua_pushfstring(lua, "=[rille] %s", path)) != 0)
            return lua_error(lua);
        return 1;
    }
    return 0;
}

// Ahead of the file searchers, so that no file in the working folder can shadow a built-in module.
static void install_searcher(lua_State *lua) {
    lua_getfield(lua, -1, "loaders");
    for (int i = (int)lua_objlen(lua, -1); i >= 2; i--) {
        lua_rawgeti(lua, -1, i);
        lua_rawseti(lua, -2, i + 1);
    }
    lua_pushcfunction(lua, search_embedded);
    lua_rawseti(lua, -2, 2);
    lua_pop(lua, 1);
}

// The module `rille.host`, which types/rille_host.lua describes.
static void push_host_module(lua_State *lua, rille_host *host) {
    lua_newtable(lua);
    lua_pushlightuserdata(lua, host);
    lua_setfield(lua, -2, "pointer");
    lua_pushstring(lua, rille_version());
    lua_setfield(lua, -2, "version");

    Dl_info library;
    if (!dladdr(embedded_files, &library))
        luaL_error(lua, "cannot find librille's own path");
    char path[PATH_MAX]; // absolute, since the application may change its folder
    lua_pushstring(lua, library.dli_fname[0] != '/' && realpath(library.dli_fname, path) ? path : library.dli_fname);
    lua_setfield(lua, -2, "library");

    lua_newtable(lua);
    for (const embedded_file *file = embedded_files; file->path; file++) {
        lua_pushstring(lua, file->text);
        lua_setfield(lua, -2, file->path);
    }
    lua_setfield(lua, -2, "files");

    lua_newtable(lua);
    for (const private_function *function = private_functions; function->name; function++) {
        lua_pushlightuserdata(lua, function->address);
        lua_setfield(lua, -2, function->name);
    }
    lua_setfield(lua, -2, "functions");
}

// luv's own way with an error in a callback is to print it and exit. This leaves it for the scheduler to raise.
static int call_back(lua_State *lua, int arguments, int results, int flags) {
    (void)flags;
    int top = lua_gettop(lua) - arguments - 1, failure = lua_pcall(lua, arguments, results, 0);
    if (!failure)
        return lua_gettop(lua) - top;
    lua_getfield(lua, LUA_REGISTRYINDEX, "rille.host");
    lua_insert(lua, -2);
    lua_setfield(lua, -2, "callback_error");
    lua_settop(lua, top);
    uv_stop(luv_loop(lua));
    return -failure;
}

int modules_install(lua_State *lua) {
    rille_host *host = lua_touserdata(lua, 1);
    luv_set_loop(lua, &host->loop);
    luv_set_callback(lua, call_back);

    lua_getglobal(lua, "package");
    install_searcher(lua);
    lua_getfield(lua, -1, "preload");
    luaL_register(lua, NULL, c_modules);
    lua_getfield(lua, -2, "loaded");
    push_host_module(lua, host);
    lua_pushvalue(lua, -1);
    lua_setfield(lua, LUA_REGISTRYINDEX, "rille.host");
    lua_setfield(lua, -2, "rille.host");

    lua_getglobal(lua, "require");
    lua_pushliteral(lua, "rille.base.jit_repairs");
    lua_call(lua, 1, 0);
    return 0;
}
