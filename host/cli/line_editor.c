#include "ffi/line_editor.h"

#include <errno.h>
#include <histedit.h>
#include <locale.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <termios.h>
#include <unistd.h>
#include <wchar.h>

enum { HISTORY_LINES = 1000, LUA_SIDE = 0, EDITOR_SIDE = 1 };

struct rille_editor {
    int sockets[2];
    pthread_t thread;
    char *history_path;
    // The rest belongs to the thread.
    EditLine *edit;
    History *lines;
    bool is_reading, is_pasting, is_dropped, is_closed;
    char prompt[16], packet[RILLE_EDITOR_PACKET_BYTES + 1];
};

static rille_editor *editor_of(EditLine *edit) {
    void *editor = NULL;
    el_get(edit, EL_CLIENTDATA, &editor);
    return editor;
}

static void tell(const rille_editor *editor, char kind, const char *text, size_t size) {
    struct iovec parts[] = {{&kind, 1}, {(void *)text, size}};
    if (sendmsg(editor->sockets[EDITOR_SIDE], &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL) < 0)
        send(editor->sockets[EDITOR_SIDE], &kind, 1, MSG_NOSIGNAL);
}

// The line may have wrapped, so this goes up to its first row before it erases.
static void erase_line(const rille_editor *editor) {
    const LineInfoW *line = el_wline(editor->edit);
    struct winsize window = {0};
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &window);
    int column = (int)strlen(editor->prompt) + wcswidth(line->buffer, (size_t)(line->cursor - line->buffer));
    for (int row = window.ws_col ? column / window.ws_col : 0; row > 0; row--)
        fputs("\033[A", stdout);
    fputs("\r\033[J", stdout);
}

// Waits for a packet, does what it says unless that is to read, and returns its letter: 0 once Lua has closed.
static char obey(rille_editor *editor) {
    ssize_t size = recv(editor->sockets[EDITOR_SIDE], editor->packet, RILLE_EDITOR_PACKET_BYTES, 0);
    editor->is_closed = size <= 0;
    editor->packet[editor->is_closed ? 0 : size] = '\0';
    if (editor->packet[0] == RILLE_EDITOR_INSERT) {
        el_insertstr(editor->edit, editor->packet + 1);
    } else if (editor->packet[0] == RILLE_EDITOR_SHOW) {
        if (editor->is_reading)
            erase_line(editor);
        puts(editor->packet + 1);
        if (editor->is_reading)
            el_set(editor->edit, EL_REFRESH);
        fflush(stdout);
    }
    return editor->packet[0];
}

static unsigned char on_tab(EditLine *edit, int key) {
    (void)key;
    rille_editor *editor = editor_of(edit);
    if (editor->is_pasting)
        return el_insertstr(edit, "\t") == 0 ? CC_REFRESH : CC_ERROR;
    const LineInfo *line = el_line(edit);
    tell(editor, RILLE_EDITOR_TAB, line->buffer, (size_t)(line->cursor - line->buffer));
    while (obey(editor) != RILLE_EDITOR_INSERT && !editor->is_closed) {
    }
    return CC_REFRESH;
}

static unsigned char on_paste_start(EditLine *edit, int key) {
    (void)key;
    editor_of(edit)->is_pasting = true;
    return CC_NORM;
}

static unsigned char on_paste_end(EditLine *edit, int key) {
    (void)key;
    editor_of(edit)->is_pasting = false;
    return CC_NORM;
}

// Has the terminal mark what is pasted, so that a tab in it completes nothing.
static void mark_pastes(bool is_on) {
    fputs(is_on ? "\033[?2004h" : "\033[?2004l", stdout);
    fflush(stdout);
}

// As signals, Ctrl-C would reach the programs that tasks run, and Ctrl-Z would leave the terminal raw. So they are
// keys.
static void make_terminal_raw(const rille_editor *editor) {
    struct termios modes;
    el_set(editor->edit, EL_PREP_TERM, 1);
    if (tcgetattr(STDIN_FILENO, &modes) == 0) {
        modes.c_cc[VINTR] = modes.c_cc[VSUSP] = _POSIX_VDISABLE;
        tcsetattr(STDIN_FILENO, TCSANOW, &modes);
    }
    mark_pastes(true);
}

static void suspend(const rille_editor *editor) {
    el_set(editor->edit, EL_PREP_TERM, 0);
    mark_pastes(false);
    raise(SIGTSTP);
    make_terminal_raw(editor);
    el_set(editor->edit, EL_REFRESH);
    fflush(stdout);
}

// Obeys Lua until a byte is typed. False if none will come.
static bool read_byte(rille_editor *editor, char *byte) {
    struct pollfd sources[] = {{editor->sockets[EDITOR_SIDE], POLLIN, 0}, {STDIN_FILENO, POLLIN, 0}};
    while (!editor->is_closed && (poll(sources, 2, -1) > 0 || errno == EINTR)) {
        if (sources[0].revents)
            obey(editor);
        else if (sources[1].revents)
            return read(STDIN_FILENO, byte, 1) == 1;
    }
    return false;
}

static int read_key(EditLine *edit, wchar_t *key) {
    rille_editor *editor = editor_of(edit);
    mbstate_t state = {0};
    char byte;
    while (!editor->is_dropped && read_byte(editor, &byte)) {
        size_t size = mbrtowc(key, &byte, 1, &state);
        editor->is_dropped = byte == CTRL('c');
        if (byte == CTRL('z'))
            suspend(editor);
        else if (size == (size_t)-1)
            state = (mbstate_t){0};
        else if (size != (size_t)-2 && !editor->is_dropped)
            return 1;
    }
    return 0;
}

static char *prompt_of(EditLine *edit) {
    return editor_of(edit)->prompt;
}

static void load_history(const rille_editor *editor, History *lines) {
    HistEvent event;
    history(lines, &event, H_SETSIZE, HISTORY_LINES);
    history(lines, &event, H_SETUNIQUE, 1);
    if (editor->history_path)
        history(lines, &event, H_LOAD, editor->history_path);
}

// The file is read again first, so that it keeps what other REPLs have added.
static void save_line(const rille_editor *editor, const char *line) {
    HistEvent event;
    History *saved = editor->history_path ? history_init() : NULL;
    if (saved) {
        load_history(editor, saved);
        history(saved, &event, H_ENTER, line);
        history(saved, &event, H_SAVE, editor->history_path);
        history_end(saved);
    }
}

static void read_line(rille_editor *editor) {
    int count;
    snprintf(editor->prompt, sizeof editor->prompt, "%.15s", editor->packet + 1);
    el_resize(editor->edit);
    make_terminal_raw(editor);
    editor->is_reading = true;
    editor->is_dropped = false;
    const char *typed = el_gets(editor->edit, &count);
    editor->is_reading = false;
    char *line = typed && !editor->is_dropped && !editor->is_closed ? strndup(typed, strcspn(typed, "\n")) : NULL;
    if (!line)
        puts(editor->is_dropped ? "^C" : "");
    editor->is_pasting &= !editor->is_dropped;
    mark_pastes(false);
    if (line && *line)
        history(editor->lines, &(HistEvent){0}, H_ENTER, line);
    int kind = line ? RILLE_EDITOR_LINE : editor->is_dropped ? RILLE_EDITOR_DROPPED : RILLE_EDITOR_END;
    if (line && editor->is_pasting)
        kind = RILLE_EDITOR_PASTED;
    tell(editor, (char)kind, line, line ? strlen(line) : 0);
    free(line);
}

static void configure(rille_editor *editor) {
    load_history(editor, editor->lines);
    EditLine *edit = editor->edit;
    el_set(edit, EL_CLIENTDATA, editor);
    el_set(edit, EL_EDITOR, "emacs");
    el_set(edit, EL_PROMPT, prompt_of);
    el_set(edit, EL_HIST, history, editor->lines);
    el_set(edit, EL_ADDFN, "rille-complete", "Complete a name", on_tab);
    el_set(edit, EL_ADDFN, "rille-paste-start", "Take tabs as text", on_paste_start);
    el_set(edit, EL_ADDFN, "rille-paste-end", "Complete at tabs again", on_paste_end);
    const char *keys[][2] = {{"\033[200~", "rille-paste-start"}, {"\033[201~", "rille-paste-end"},
                             {"^I", "rille-complete"},           {"^R", "em-inc-search-prev"},
                             {"^W", "ed-delete-prev-word"},      {"\033[3~", "ed-delete-next-char"},
                             {"\033[1~", "ed-move-to-beg"},      {"\033[4~", "ed-move-to-end"},
                             {"\033[1;5D", "ed-prev-word"},      {"\033[1;5C", "em-next-word"}};
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++)
        el_set(edit, EL_BIND, keys[i][0], keys[i][1], NULL);
    el_source(edit, NULL);
    el_wset(edit, EL_GETCFN, read_key);
}

static void *edit_lines(void *argument) {
    rille_editor *editor = argument;
    // In the C locale libedit drops every byte beyond ASCII.
    locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0), before = uselocale(utf8);
    editor->edit = el_init("rille", stdin, stdout, stderr);
    editor->lines = history_init();
    if (editor->edit && editor->lines) {
        configure(editor);
        while (!editor->is_closed) {
            char kind = obey(editor);
            if (kind == RILLE_EDITOR_READ)
                read_line(editor);
            else if (kind == RILLE_EDITOR_SAVE)
                save_line(editor, editor->packet + 1);
        }
    }
    shutdown(editor->sockets[EDITOR_SIDE], SHUT_WR);
    if (editor->edit)
        el_end(editor->edit);
    if (editor->lines)
        history_end(editor->lines);
    uselocale(before);
    if (utf8)
        freelocale(utf8);
    return NULL;
}

static void free_editor(rille_editor *editor) {
    close(editor->sockets[LUA_SIDE]);
    close(editor->sockets[EDITOR_SIDE]);
    free(editor->history_path);
    free(editor);
}

rille_editor *rille_editor_open(const char *history_path) {
    rille_editor *editor = calloc(1, sizeof *editor);
    if (!editor || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, editor->sockets) != 0) {
        free(editor);
        return NULL;
    }
    editor->history_path = history_path ? strdup(history_path) : NULL;
    sigset_t others, before;
    sigfillset(&others);
    sigdelset(&others, SIGTSTP);
    pthread_sigmask(SIG_BLOCK, &others, &before);
    int failure = pthread_create(&editor->thread, NULL, edit_lines, editor);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!failure)
        return editor;
    free_editor(editor);
    return NULL;
}

int rille_editor_socket(const rille_editor *editor) {
    return editor->sockets[LUA_SIDE];
}

void rille_editor_close(rille_editor *editor) {
    shutdown(editor->sockets[LUA_SIDE], SHUT_WR);
    pthread_join(editor->thread, NULL);
    free_editor(editor);
}

int rille_input_is_ready(void) {
    return poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, 0) > 0;
}
