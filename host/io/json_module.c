#include "host/io/json_module.h"

#include <lauxlib.h>
#include <math.h>
#include <string.h>

#include "host/io/json_parse.h"

// The stack slots of push_tree's arguments.
enum { TREE = 1, NULL_VALUE, ARRAY_SHAPE };

static void push_value(lua_State *lua, json_t *value);

static void push_text(lua_State *lua, const char *text) {
    if (!strchr(text, JSON_MARK)) {
        lua_pushstring(lua, text);
        return;
    }
    luaL_Buffer buffer;
    luaL_buffinit(lua, &buffer);
    for (; *text; text++) {
        int byte = *text == JSON_MARK ? *++text - '0' : *text;
        luaL_addchar(&buffer, byte);
    }
    luaL_pushresult(&buffer);
}

static const char *long_integer_digits(const json_t *value) {
    const char *text = json_string_value(value);
    return text && text[0] == JSON_MARK && text[1] == JSON_MARK_DIGITS ? text + 2 : NULL;
}

// Takes the key off the stack, and sets it in the table at slot `table`. The slot after that holds the shape's
// `written` table, or nil until one is needed.
static void set_member(lua_State *lua, int table, json_t *value) {
    const char *digits = long_integer_digits(value);
    if (digits || (json_is_real(value) && json_real_value(value) == floor(json_real_value(value)))) {
        if (lua_isnil(lua, table + 1)) {
            lua_newtable(lua);
            lua_replace(lua, table + 1);
        }
        lua_pushvalue(lua, -1);
        if (digits)
            lua_pushstring(lua, digits);
        else
            lua_pushnumber(lua, json_real_value(value));
        lua_rawset(lua, table + 1);
    }
    push_value(lua, value);
    lua_rawset(lua, table);
}

// Replaces the `written` slot, on top of the stack, with a new shape that holds it.
static void push_shape(lua_State *lua, const char *kind) {
    lua_createtable(lua, 0, 2);
    lua_insert(lua, -2);
    lua_setfield(lua, -2, "written");
    lua_pushstring(lua, kind);
    lua_setfield(lua, -2, "json");
}

static void push_array(lua_State *lua, json_t *array) {
    lua_createtable(lua, (int)json_array_size(array), 0);
    int table = lua_gettop(lua);
    lua_pushnil(lua);
    for (size_t i = 0; i < json_array_size(array); i++) {
        lua_pushinteger(lua, (lua_Integer)i + 1);
        set_member(lua, table, json_array_get(array, i));
    }
    if (lua_isnil(lua, -1)) {
        lua_pop(lua, 1);
        lua_pushvalue(lua, ARRAY_SHAPE);
    } else {
        push_shape(lua, "array");
    }
    lua_setmetatable(lua, table);
}

static void push_object(lua_State *lua, json_t *object) {
    int size = (int)json_object_size(object), count = 0;
    lua_createtable(lua, size, 0);
    int keys = lua_gettop(lua), table = keys + 1;
    lua_createtable(lua, 0, size);
    lua_pushnil(lua);
    for (void *member = json_object_iter(object); member; member = json_object_iter_next(object, member)) {
        push_text(lua, json_object_iter_key(member));
        lua_pushvalue(lua, -1);
        lua_rawseti(lua, keys, ++count);
        set_member(lua, table, json_object_iter_value(member));
    }
    push_shape(lua, "object");
    lua_pushvalue(lua, keys);
    lua_setfield(lua, -2, "keys");
    lua_setmetatable(lua, table);
    lua_remove(lua, keys);
}

static void push_value(lua_State *lua, json_t *value) {
    luaL_checkstack(lua, LUA_MINSTACK, "JSON nesting");
    const char *digits = long_integer_digits(value);
    if (digits) {
        lua_pushstring(lua, digits);
        lua_pushnumber(lua, lua_tonumber(lua, -1));
        lua_remove(lua, -2);
    } else if (json_is_string(value)) {
        push_text(lua, json_string_value(value));
    } else if (json_is_number(value)) {
        lua_pushnumber(lua, json_number_value(value));
    } else if (json_is_array(value)) {
        push_array(lua, value);
    } else if (json_is_object(value)) {
        push_object(lua, value);
    } else if (json_is_null(value)) {
        lua_pushvalue(lua, NULL_VALUE);
    } else {
        lua_pushboolean(lua, json_is_true(value));
    }
}

static int push_tree(lua_State *lua) {
    push_value(lua, lua_touserdata(lua, TREE));
    return 1;
}

static int parse(lua_State *lua) {
    size_t size;
    const char *text = luaL_checklstring(lua, 1, &size);
    lua_pushcfunction(lua, push_tree);
    json_fault fault;
    json_t *tree = json_parse(&fault, text, size, 0);
    if (!tree) {
        lua_pushnil(lua);
        lua_pushinteger(lua, (lua_Integer)fault.line);
        lua_pushinteger(lua, (lua_Integer)fault.column);
        lua_pushstring(lua, fault.cause);
        return 4;
    }
    lua_pushlightuserdata(lua, tree);
    lua_pushvalue(lua, NULL_VALUE);
    lua_pushvalue(lua, ARRAY_SHAPE);
    // Protected, so that the tree is freed even when Lua runs out of memory.
    int status = lua_pcall(lua, 3, 1, 0);
    json_decref(tree);
    return status == 0 ? 1 : lua_error(lua);
}

int luaopen_json_parse(lua_State *lua) {
    lua_pushcfunction(lua, parse);
    return 1;
}
