// A host as a guest in the application's process.
#include <dirent.h>
#include <errno.h>
#include <fenv.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cases.h"

static void reports_errors(rille_host *host, const char *folder) {
    (void)folder;
    CHECK(strcmp(rille_version(), RILLE_VERSION) == 0);
    FAILS(rille_host_eval(host, "x = = 1"), RILLE_FAILED, "(chunk):1: unexpected symbol");
    FAILS(rille_host_eval(host, "\nrille.zeros('big')"), RILLE_FAILED, "(chunk):2: zeros: the shape must be a list");
    FAILS(rille_host_eval(host, "local t; return t.x"), RILLE_FAILED, "stack traceback");
    FAILS(rille_host_eval(host, "error({})"), RILLE_FAILED, "table: ");
    FAILS(rille_host_eval(host, "rille.async.wait(function() end)"), RILLE_FAILED, "deadlock");
    FAILS(rille_host_eval(host, NULL), RILLE_USAGE, "the code is NULL");
    FAILS(rille_host_call(host, "no.such", 0, NULL, NULL), RILLE_USAGE, "no.such is nil, not a function");
    FAILS(rille_host_run(host, "gpro", NULL), RILLE_USAGE, "did you mean \"grpo\"");
    FAILS(rille_host_run(host, "grpo", (const char *[]){"--step", "1", NULL}), RILLE_USAGE, "did you mean --steps");
    FAILS(rille_host_wait(host, "nobody"), RILLE_USAGE, "no run is named \"nobody\"");
    OK(rille_host_eval(host, "function three() rille.async.sleep(0.001) return 3 end"));
    CHECK(number_from(host, "three") == 3);
}

static void never_exits(rille_host *host, const char *folder) {
    (void)folder;
    FAILS(rille_host_eval(host, "os.exit(3)"), RILLE_FAILED, "os.exit(3)");
    OK(rille_host_eval(host, "os.exit() error('not reached')"));
    OK(rille_host_run(host, "grpo", (const char *[]){"--help", NULL}));
    FAILS(rille_host_eval(host, "require('luv').new_timer():start(0, 0, function() error('in a callback') end)\n"
                                "rille.async.sleep(60)"),
          RILLE_FAILED, "in a callback");
    // The program ends before it has read its input, which raises SIGPIPE.
    OK(rille_host_eval(host, "assert(rille.async.exec({ 'true' }, { input = ('x'):rep(2 ^ 22) }).status == 0)"));
}

static void leaves_signals_alone(rille_host *host, const char *folder) {
    struct sigaction before[NSIG] = {0}, after[NSIG] = {0};
    sigset_t mask;
    for (int number = 1; number < NSIG; number++)
        sigaction(number, NULL, &before[number]);
    CHECK(before[SIGINT].sa_handler == SIG_DFL && before[SIGTERM].sa_handler == SIG_DFL);
    OK(rille_host_run(host, "ppo_control", (const char *[]){"--steps", "2", "--out", folder, NULL}));
    // The socket never answers, but by then libcurl has done all that it does to the process.
    OK(rille_host_eval(host, "local own = require('luv').new_tcp() own:bind('127.0.0.1', 0)\n"
                             "assert(not rille.async.request('http://127.0.0.1:' .. own:getsockname().port,\n"
                             "  { direct = true, timeout = 1 }))"));
    pthread_sigmask(SIG_BLOCK, NULL, &mask);
    for (int number = 1; number < NSIG; number++) {
        sigaction(number, NULL, &after[number]);
        CHECK(after[number].sa_handler == before[number].sa_handler && sigismember(&mask, number) != 1);
    }
}

static void ignores_rounding_mode(rille_host *host, const char *folder) {
    (void)folder;
    OK(rille_host_eval(host, "function third() return (rille.ones({}) / rille.full({}, 3)):item() end"));
    fesetround(FE_DOWNWARD);
    CHECK(number_from(host, "third") == 0x1.555556p-2);
    CHECK(fegetround() == FE_DOWNWARD);
}

static void *interrupt_soon(void *host) {
    usleep(50000);
    rille_host_interrupt(host);
    return NULL;
}

static void is_interrupted_from_another_thread(rille_host *host, const char *folder) {
    (void)folder;
    const char *endless[] = {"rille.async.sleep(600)", "while true do rille.ones({ 4 }):sum() end"};
    for (int i = 0; i < 2; i++) {
        pthread_t thread;
        pthread_create(&thread, NULL, interrupt_soon, host);
        FAILS(rille_host_eval(host, endless[i]), RILLE_INTERRUPTED, "interrupted");
        pthread_join(thread, NULL);
        OK(rille_host_eval(host, "rille.ones({ 4 }):sum()"));
        OK(rille_host_poll(host, 1));
    }
}

static void treats_a_file_as_the_command_does(rille_host *host, const char *folder) {
    char code[4200], endless[4096], failing[4096];
    snprintf(endless, sizeof endless, "%s/endless.lua", folder);
    snprintf(failing, sizeof failing, "%s/failing.lua", folder);
    snprintf(code, sizeof code, "folder = '%s'", folder);
    OK(rille_host_eval(host, code));
    OK(rille_host_eval(host, "local write = require('rille.base.fs').write\n"
                             "write(folder .. '/endless.lua', 'while true do rille.ones({ 4 }):sum() end')\n"
                             "write(folder .. '/failing.lua', 'rille.async.spawn(error, \"unheard\")')"));
    FAILS(rille_host_run(host, failing, NULL), RILLE_FAILED, "unheard");
    pthread_t thread;
    pthread_create(&thread, NULL, interrupt_soon, host);
    FAILS(rille_host_run(host, endless, NULL), RILLE_INTERRUPTED, "interrupted");
    pthread_join(thread, NULL);

    // A run answers an interrupt by itself, between its steps.
    pthread_create(&thread, NULL, interrupt_soon, host);
    FAILS(rille_host_eval(host, "local options = rille.run.options({ '--out', folder, '--steps', '1e9' }, '')\n"
                                "for _ in rille.run.start(options):steps() do end"),
          RILLE_INTERRUPTED, "interrupted");
    pthread_join(thread, NULL);
    OK(rille_host_eval(host, ""));

    OK(rille_host_eval(host, "late = rille.async.spawn(function() rille.async.sleep(0.2) error('late') end)\n"
                             "assert(not rille.async.timeout(0, late.await, late))"));
    int status;
    while ((status = rille_host_poll(host, 0)) == RILLE_RUNNING) {
    }
    FAILS(status, RILLE_FAILED, "late");
}

static void keeps_hosts_apart(rille_host *host, const char *folder) {
    (void)folder;
    rille_host *other = rille_host_create();
    OK(rille_host_eval(host, "rille.threads(3) function threads() return rille.threads() end"));
    OK(rille_host_eval(other, "assert(threads == nil) rille.threads(5) function threads() return rille.threads() end"));
    rille_host_interrupt(other);
    CHECK(number_from(host, "threads") == 3);
    CHECK(rille_host_eval(other, "") == RILLE_INTERRUPTED);
    CHECK(number_from(other, "threads") == 5);
    rille_host_destroy(other);
    CHECK(number_from(host, "threads") == 3);
}

static int entries_of(const char *path) {
    int count = 0;
    DIR *folder = opendir(path);
    while (folder && readdir(folder))
        count++;
    CHECK(folder && closedir(folder) == 0);
    return count;
}

// LuaJIT and the tensors' heaps map their memory themselves, where a leak checker does not look.
static long mapped_pages(void) {
    char text[64] = "";
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(file && fgets(text, sizeof text, file) && fclose(file) == 0);
    return strtol(text, NULL, 10);
}

static void release(void *count) {
    ++*(int *)count;
}

static void use_and_destroy(int *released) {
    rille_host *host = rille_host_create();
    float numbers[4] = {1, 2, 3, 4};
    rille_buffer buffer = {.data = numbers, .dtype = "f32", .rank = 1, .shape = (int64_t[]){4}};
    OK(rille_host_lend(host, "numbers", &buffer, release, released));
    OK(rille_host_eval(host, "kept = rille.ones({ 300, 300 }, { requires_grad = true });\n"
                             "(kept:sum() * rille.app.numbers):sum():backward() rille.json.decode('[1]')\n"
                             "rille.async.spawn(rille.async.sleep, 600)"));
    CHECK(rille_host_poll(host, 0) == RILLE_RUNNING);
    rille_host_destroy(host);
}

// This program is built without a sanitizer, whose own allocator would hide the C library's count.
static void leaks_nothing(rille_host *host, const char *folder) {
    (void)folder;
    (void)host;
    enum { WARM_UP = 20, CYCLES = 1000 };
    int released = 0;
    for (int i = 0; i < WARM_UP; i++)
        use_and_destroy(&released);
    long pages = mapped_pages(), heap = (long)mallinfo2().uordblks;
    int descriptors = entries_of("/proc/self/fd"), threads = entries_of("/proc/self/task");
    for (int i = 0; i < CYCLES; i++)
        use_and_destroy(&released);
    CHECK(released == WARM_UP + CYCLES);
    CHECK(entries_of("/proc/self/fd") == descriptors && entries_of("/proc/self/task") == threads);
    // The smallest leak would be a page, or 32 bytes of heap, in each cycle.
    CHECK(mapped_pages() - pages < CYCLES / 2);
    CHECK((long)mallinfo2().uordblks - heap < CYCLES * 16L);
}

static void leaves_no_process(rille_host *unused, const char *folder) {
    (void)unused;
    (void)folder;
    rille_host *host = rille_host_create();
    OK(rille_host_eval(host, "rille.async.spawn(rille.async.exec, { 'sleep', '600' }) rille.async.sleep(0)"));
    rille_host_destroy(host);
    CHECK(waitpid(-1, NULL, WNOHANG) == -1 && errno == ECHILD);
}

int main(int argc, char **argv) {
    const test_case cases[] = {
        {"returns each error with its status, and goes on", reports_errors},
        {"never ends the process", never_exits},
        {"trains in silence, and installs no signal handler", leaves_signals_alone},
        {"computes alike under the application's rounding mode, and keeps that", ignores_rounding_mode},
        {"is interrupted from another thread, and goes on", is_interrupted_from_another_thread},
        {"loses no interrupt and no error, and repeats none", treats_a_file_as_the_command_does},
        {"shares nothing with a second host", keeps_hosts_apart},
        {"leaks nothing in 1,000 cycles", leaks_nothing},
        {"leaves no child process behind", leaves_no_process},
        {NULL, NULL},
    };
    return run_cases(cases, argc, argv);
}
