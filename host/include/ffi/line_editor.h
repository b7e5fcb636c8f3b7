// libedit on a thread of its own, so that tasks run while a line is typed, and typing stays smooth while they compute.
// Lua talks to it through a socket. Each packet is one of these letters and then text.
#pragma once

enum {
    // From Lua
    RILLE_EDITOR_READ = 'r',   // a line, after this prompt
    RILLE_EDITOR_SHOW = 's',   // this text above the line
    RILLE_EDITOR_INSERT = 'i', // this text at the cursor; the answer to a tab
    RILLE_EDITOR_SAVE = 'h',   // this line in the history file
    // To Lua
    RILLE_EDITOR_TAB = 't',     // was pressed after this text
    RILLE_EDITOR_LINE = 'l',    // this one
    RILLE_EDITOR_PASTED = 'p',  // this line, and the paste goes on
    RILLE_EDITOR_DROPPED = 'd', // the line, by Ctrl-C
    RILLE_EDITOR_END = 'e',     // of the input
    RILLE_EDITOR_PACKET_BYTES = 65536
};

typedef struct rille_editor rille_editor;

// `history_path` may be NULL. Returns NULL when memory, descriptors or threads run out.
rille_editor *rille_editor_open(const char *history_path);
int rille_editor_socket(const rille_editor *editor);
// Abandons a line that is being typed, and leaves the terminal as it was.
void rille_editor_close(rille_editor *editor);

// Whether a read of standard input would return at once.
int rille_input_is_ready(void);
