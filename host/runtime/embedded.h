// Lua modules, built-in recipes and FFI headers, compiled in by scripts/embed-files.
#pragma once

typedef struct {
    const char *path;
    const char *text;
} embedded_file;

// Lua's FFI finds the functions of host/include/ffi here, so that the library need not export them.
typedef struct {
    const char *name;
    void *address;
} private_function;

// Each ends with NULLs.
extern const embedded_file embedded_files[];
extern const private_function private_functions[];
