// Joins libFuzzer to the Lua file that RILLE_FUZZ_TARGET names. That file returns a table with `run(input)`, any error
// of which is a finding, and perhaps `mutate(input, seed)`. If `run` returns false, the lines of Lua that the input
// reached do not count towards keeping it.
#include <lauxlib.h>
#include <luajit.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "host/runtime/host.h"
#include "rille.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t capacity);
size_t __sanitizer_get_current_allocated_bytes(void); // NOLINT(bugprone-reserved-identifier)

enum { COUNTER_BITS = 16, LINE_BITS = 22, COLLECT_ABOVE_BYTES = 64 << 20 };
// The slots of the Lua stack.
enum { TRACEBACK = 1, TARGET };

static rille_host *host;

// libFuzzer treats these as it does the counters of edges in C. Each counts steps from one line of Lua to another.
__attribute__((section("__libfuzzer_extra_counters"))) static uint8_t counters[1 << COUNTER_BITS];
static bool reached_lines[1 << LINE_BITS];
static uint32_t last_line;

static void *allocate(void *unused, void *block, size_t old_size, size_t size) {
    (void)unused, (void)old_size;
    if (size > 0)
        return realloc(block, size);
    free(block);
    return NULL;
}

// Takes the place of LuaJIT's, whose own allocator would hide from ASan the strings and arrays that Lua lends to C.
lua_State *luaL_newstate(void) {
    return lua_newstate(allocate, NULL);
}

// Names are hashed by their text, since their addresses differ from run to run.
static uint32_t hash_of_file(const char *name) {
    static const char *last_name;
    static uint32_t hash;
    if (name != last_name) {
        last_name = name;
        for (hash = 0; *name; name++)
            hash = (hash + (uint8_t)*name) * 0x9E3779B1U;
    }
    return hash;
}

static void on_line(lua_State *lua, lua_Debug *place) {
    lua_getinfo(lua, "S", place);
    if (place->source[0] == '@') // a file of the fuzzer's own
        return;
    uint32_t line = (hash_of_file(place->source) + (uint32_t)place->currentline) * 0x9E3779B1U;
    uint8_t *counter = &counters[(line ^ last_line >> 1) >> (32 - COUNTER_BITS)];
    *counter += *counter < UINT8_MAX;
    reached_lines[line >> (32 - LINE_BITS)] = true;
    last_line = line;
}

static void abort_on_error(int status) {
    if (status != 0) {
        fprintf(stderr, "Lua fault: %s\n", lua_tostring(host->lua, -1));
        abort();
    }
}

// With the host gone, whatever LeakSanitizer then finds is a leak.
static void finish(void) {
    size_t lines = 0;
    for (size_t i = 0; i < sizeof reached_lines; i++)
        lines += reached_lines[i];
    fprintf(stderr, "stat::lua_lines: %zu\nstat::cpu_seconds: %ld\n", lines, (long)(clock() / CLOCKS_PER_SEC));
    rille_host_destroy(host);
    host = NULL;
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    const char *target = getenv("RILLE_FUZZ_TARGET");
    if (!target || !(host = rille_host_create())) {
        fputs("cannot start; RILLE_FUZZ_TARGET must name a file of tests/fuzz/targets\n", stderr);
        exit(2);
    }
    lua_State *lua = host->lua;
    // Compiled code calls no hook.
    luaJIT_setmode(lua, 0, LUAJIT_MODE_ENGINE | LUAJIT_MODE_OFF);
    lua_settop(lua, 0);
    abort_on_error(luaL_dostring(lua, "package.path = 'tests/?.lua'; return debug.traceback"));
    abort_on_error(luaL_loadfile(lua, target) || lua_pcall(lua, 0, 1, TRACEBACK));
    return atexit(finish);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    lua_State *lua = host->lua;
    lua_getfield(lua, TARGET, "run");
    lua_pushlstring(lua, (const char *)data, size);
    last_line = 0;
    lua_sethook(lua, on_line, LUA_MASKLINE, 0);
    int status = lua_pcall(lua, 1, 1, TRACEBACK);
    lua_sethook(lua, NULL, 0, 0);
    abort_on_error(status);
    if (lua_isboolean(lua, -1) && !lua_toboolean(lua, -1))
        memset(counters, 0, sizeof counters);
    lua_settop(lua, TARGET);
    // The collector cannot see what earlier inputs left in C.
    if (__sanitizer_get_current_allocated_bytes() > COLLECT_ABOVE_BYTES)
        lua_gc(lua, LUA_GCCOLLECT, 0);
    return 0;
}

// The target makes half of the mutations, if it can.
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed) {
    lua_State *lua = host->lua;
    size_t new_size = 0;
    lua_getfield(lua, TARGET, "mutate");
    if (seed % 2 == 0 && !lua_isnil(lua, -1)) {
        lua_pushlstring(lua, (const char *)data, size);
        lua_pushnumber(lua, seed);
        abort_on_error(lua_pcall(lua, 2, 1, TRACEBACK));
        const char *mutated = lua_tolstring(lua, -1, &new_size);
        if (mutated && new_size <= capacity)
            memcpy(data, mutated, new_size);
    }
    lua_settop(lua, TARGET);
    return new_size > 0 && new_size <= capacity ? new_size : LLVMFuzzerMutate(data, size, capacity);
}
