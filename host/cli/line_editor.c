#include "ffi/line_editor.h"

#include <editline/readline.h>
#include <stdlib.h>

// The history owns the text that is returned, so the caller has nothing to free.
const char *rille_line_read(const char *prompt) {
    char *line = readline(prompt);
    if (!line)
        return NULL;
    HIST_ENTRY *kept = NULL;
    if (*line) {
        add_history(line);
        kept = history_get(history_base + history_length - 1);
    }
    free(line);
    return kept ? kept->line : "";
}
