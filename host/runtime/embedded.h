// Lua modules, built-in recipes and FFI headers, compiled in by scripts/embed-files.
#pragma once

typedef struct {
    const char *path;
    const char *text;
} embedded_file;

// Ends with a NULL path.
extern const embedded_file embedded_files[];
