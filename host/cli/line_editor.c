#include "ffi/line_editor.h"

#include <editline/readline.h>
#include <locale.h>
#include <stdlib.h>

// The history owns the text that is returned, so the caller has nothing to free.
const char *rille_line_read(const char *prompt) {
    // In the C locale libedit drops every byte beyond ASCII. Lua's patterns must keep that locale, though.
    locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0), before = uselocale(utf8);
    char *line = readline(prompt);
    HIST_ENTRY *kept = NULL;
    if (line && *line) {
        add_history(line);
        kept = history_get(history_base + history_length - 1);
    }
    uselocale(before);
    if (utf8)
        freelocale(utf8);
    if (!line)
        return NULL;
    free(line);
    return kept ? kept->line : "";
}
