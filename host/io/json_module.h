#pragma once

#include <lua.h>

// The module `rille.json.parse`, which is one function: parse(text, null, array_shape).
// It returns the value, or nil, line, column and cause. lua/rille/base/json/shape.lua describes its metatables.
int luaopen_json_parse(lua_State *lua);
