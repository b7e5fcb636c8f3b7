#pragma once

#include <lua.h>

// A lua_CFunction that makes the C modules and the embedded Lua modules available to `require`.
// Its one argument is the host, as a light userdata.
int modules_install(lua_State *lua);
