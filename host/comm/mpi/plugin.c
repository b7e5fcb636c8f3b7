// The plug-in's thread, and the calls by which its owner talks to it.
#include "ffi/mpi.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/prctl.h>

#include "host/comm/clock.h"
#include "host/comm/mpi/job.h"

// While pieces keep ending, the thread does not pause. Otherwise it pauses for a small part of the time since the last
// one, so a wait ends about that much too late, and a long one costs next to nothing. It sleeps and does not yield:
// beside a thread that computes, a yield gives a whole time slice away, but a sleeper gets the core back as it wakes.
#define SPIN (50 * MICROSECOND)
#define SHORTEST_PAUSE (20 * MICROSECOND)
#define LONGEST_PAUSE (5 * MILLISECOND)
#define PAUSES_PER_WAIT 64
#define ROLL_PERIOD (50 * MILLISECOND)

struct rille_mpi {
    rille_mpi_owner owner;
    pthread_t thread;
    mpi_job job;          // the thread's
    pthread_mutex_t lock; // of the rest, and of each request's `is_done`
    pthread_cond_t has_news;
    rille_mpi_request *waiting, **waiting_end, *done;
    int rank, size; // 0 until joined
    const char *failure;
    rille_mpi_state state;
    int64_t state_time;
    bool is_closing;
    int abort_status;
};

static int64_t pause_after(int64_t quiet) {
    int64_t pause = quiet / PAUSES_PER_WAIT;
    return quiet < SPIN ? 0 : pause < SHORTEST_PAUSE ? SHORTEST_PAUSE : pause > LONGEST_PAUSE ? LONGEST_PAUSE : pause;
}

// Hands over the new requests, after a pause if there are none. False when it is time to stop.
static bool take_news(rille_mpi *mpi, int64_t pause, rille_mpi_request **news) {
    pthread_mutex_lock(&mpi->lock);
    if (pause > 0 && !mpi->waiting && !mpi->is_closing) {
        struct timespec until = clock_after(CLOCK_MONOTONIC, pause);
        pthread_cond_clockwait(&mpi->has_news, &mpi->lock, CLOCK_MONOTONIC, &until);
    }
    bool goes_on = !mpi->is_closing;
    *news = mpi->waiting;
    mpi->waiting = NULL;
    mpi->waiting_end = &mpi->waiting;
    pthread_mutex_unlock(&mpi->lock);
    return goes_on;
}

// Here and in the next, the owner and its requests may be gone once it has closed.
static void hand_back(rille_mpi *mpi, rille_mpi_request *done) {
    pthread_mutex_lock(&mpi->lock);
    bool is_wanted = !mpi->is_closing;
    for (rille_mpi_request *r = done, *next = NULL; r && is_wanted; r = next) {
        next = r->next;
        r->is_done = 1;
        if (r->ticket) {
            r->next = mpi->done;
            mpi->done = r;
        }
    }
    pthread_mutex_unlock(&mpi->lock);
    if (is_wanted)
        mpi->owner.wake(mpi->owner.data);
}

static void answer_questions(rille_mpi *mpi) {
    const mpi_group *staff = mpi->job.groups[RILLE_MPI_STAFF];
    for (int asker = 0; (asker = roll_take_question(staff)) >= 0;) {
        pthread_mutex_lock(&mpi->lock);
        rille_mpi_state state = mpi->state;
        int64_t age = (clock_now(CLOCK_MONOTONIC) - mpi->state_time) / MILLISECOND;
        state.milliseconds_old = age < INT32_MAX ? (int)age : INT32_MAX;
        state.is_interrupted = !mpi->is_closing && mpi->owner.is_interrupted(mpi->owner.data);
        pthread_mutex_unlock(&mpi->lock);
        roll_answer(&mpi->job.roll, staff, asker, &state);
    }
}

static bool join(rille_mpi *mpi) {
    const char *failure = job_join(&mpi->job);
    pthread_mutex_lock(&mpi->lock);
    mpi->failure = failure;
    if (!failure) {
        mpi->rank = mpi->job.groups[RILLE_MPI_WORLD]->rank;
        mpi->size = mpi->job.groups[RILLE_MPI_WORLD]->size;
    }
    pthread_mutex_unlock(&mpi->lock);
    return !failure;
}

static void *serve(void *argument) {
    rille_mpi *mpi = argument;
    bool has_joined = join(mpi);
    prctl(PR_SET_TIMERSLACK, MICROSECOND); // or every pause is 50 microseconds longer
    rille_mpi_request *news = NULL;
    for (int64_t pause = 0, moved = 0, answered = 0; take_news(mpi, pause, &news);) {
        rille_mpi_request *done = NULL;
        for (rille_mpi_request *next = NULL; news; news = next) {
            next = news->next;
            job_add(&mpi->job, news, &done);
        }
        bool has_moved = job_advance(&mpi->job, &done);
        if (done)
            hand_back(mpi, done);
        int64_t now = clock_now(CLOCK_MONOTONIC);
        moved = has_moved ? now : moved;
        pause = mpi->job.lanes ? pause_after(now - moved) : ROLL_PERIOD;
        if (has_joined && now - answered >= ROLL_PERIOD) {
            answer_questions(mpi);
            answered = now;
        }
    }
    job_leave(&mpi->job, mpi->abort_status);
    return NULL;
}

rille_mpi *rille_mpi_open(const rille_mpi_owner *owner) {
    rille_mpi *mpi = malloc(sizeof *mpi);
    if (!mpi)
        return NULL;
    *mpi = (rille_mpi){.owner = *owner,
                       .lock = PTHREAD_MUTEX_INITIALIZER,
                       .has_news = PTHREAD_COND_INITIALIZER,
                       .waiting_end = &mpi->waiting};
    if (pthread_create(&mpi->thread, NULL, serve, mpi) == 0)
        return mpi;
    free(mpi);
    return NULL;
}

int rille_mpi_has_joined(rille_mpi *mpi, int *rank, int *size, const char **failure) {
    pthread_mutex_lock(&mpi->lock);
    *rank = mpi->rank;
    *size = mpi->size;
    *failure = mpi->failure;
    pthread_mutex_unlock(&mpi->lock);
    return *failure ? -1 : *size > 0;
}

void rille_mpi_start(rille_mpi *mpi, rille_mpi_request *request) {
    pthread_mutex_lock(&mpi->lock);
    request->next = NULL;
    *mpi->waiting_end = request;
    mpi->waiting_end = &request->next;
    pthread_mutex_unlock(&mpi->lock);
    pthread_cond_signal(&mpi->has_news);
}

int rille_mpi_is_done(rille_mpi *mpi, const rille_mpi_request *request) {
    pthread_mutex_lock(&mpi->lock);
    int is_done = request->is_done;
    pthread_mutex_unlock(&mpi->lock);
    return is_done;
}

rille_mpi_request *rille_mpi_take_done(rille_mpi *mpi) {
    pthread_mutex_lock(&mpi->lock);
    rille_mpi_request *request = mpi->done;
    mpi->done = request ? request->next : NULL;
    pthread_mutex_unlock(&mpi->lock);
    return request;
}

void rille_mpi_set_state(rille_mpi *mpi, const rille_mpi_state *state) {
    pthread_mutex_lock(&mpi->lock);
    mpi->state = *state;
    mpi->state_time = clock_now(CLOCK_MONOTONIC);
    pthread_mutex_unlock(&mpi->lock);
}

void rille_mpi_close(rille_mpi *mpi, int abort_status) {
    pthread_mutex_lock(&mpi->lock);
    mpi->is_closing = true;
    mpi->abort_status = abort_status;
    pthread_mutex_unlock(&mpi->lock);
    pthread_cond_signal(&mpi->has_news);
    // Joining and making a subgroup wait for other ranks, which after a failure may never come.
    if (abort_status ? join_within(mpi->thread, SECOND) : pthread_join(mpi->thread, NULL) == 0)
        free(mpi);
    else if (abort_status == RILLE_MPI_ABANDON)
        pthread_detach(mpi->thread);
    else
        job_abort_at_exit(abort_status, true);
}
