// Puts the calls of all ranks into one order. NCCL's kernels hold their GPU until their peers run, so they are safe
// only if every GPU launches them in the same order, across all communicators; the order of posting is not that.
//
// A call's members exchange notes over MPI, in two rounds. In the first, each says that it has posted the call, which
// until then is in nobody's way. In the second, each proposes a place after all that it knows of, and the highest
// counts (Skeen's atomic multicast). This thread never calls CUDA, which may block until an earlier kernel ends.
#include <stdlib.h>
#include <string.h>

#include "host/comm/nccl/job.h"

enum { POSTING, PROPOSING, PLACED };

typedef struct {
    rille_nccl_name name;
    rille_nccl_signature signature;
    int64_t round, place;
    cudaUUID_t gpu;
    ncclUniqueId id;
    char what[sizeof((rille_nccl_request *)0)->what];
} note;

typedef struct letter {
    struct letter *next;
    rille_mpi_request request;
    note text;
} letter;

typedef struct {
    rille_nccl *job;
    rille_nccl_request *calls;
    letter *in_transit;
    letter *early; // for a call or a round that this rank has not reached
    int64_t last_place;
} orderer;

// Sends the note; or with none, posts a receive.
static void post_letter(orderer *o, int peer, const note *text) {
    const rille_nccl_settings *settings = &o->job->settings;
    letter *l = calloc(1, sizeof *l);
    if (!l) {
        fail_job(o->job, "out of memory");
        return;
    }
    l->request = (rille_mpi_request){.group = settings->mpi_group, .count = sizeof(note), .dtype = RILLE_U8};
    l->request.peer = peer;
    if (text) {
        l->text = *text;
        l->request.kind = RILLE_MPI_SEND;
        l->request.from = &l->text;
    } else {
        l->request.kind = RILLE_MPI_RECV;
        l->request.to = &l->text;
    }
    l->next = o->in_transit;
    o->in_transit = l;
    settings->mpi_start(settings->mpi, &l->request);
}

static bool is_for(const letter *l, const rille_nccl_request *call) {
    return l->text.round == call->round && memcmp(&l->text.name, &call->name, sizeof call->name) == 0;
}

// NCCL would hang on either of these, or give wrong results.
static void check_note(rille_nccl *job, const rille_nccl_request *call, const note *text, int peer) {
    int rank = job->settings.rank;
    if (memcmp(&text->signature, &call->signature, sizeof call->signature) != 0)
        fail_job(job, "the ranks' calls differ: rank %d calls %s, and rank %d %s", rank, call->what, peer, text->what);
    else if (memcmp(&text->gpu, &job->gpu, sizeof job->gpu) == 0)
        fail_job(job, "ranks %d and %d have the same GPU, but each needs its own; see CUDA_VISIBLE_DEVICES",
                 rank < peer ? rank : peer, rank < peer ? peer : rank);
}

static void read_letter(orderer *o, rille_nccl_request *call, letter *l) {
    rille_nccl_communicator *communicator = call->communicator;
    check_note(o->job, call, &l->text, l->request.peer);
    if (!communicator->has_id && l->request.peer == communicator->members[0]) {
        communicator->id = l->text.id;
        communicator->has_id = true;
    }
    if (l->text.place > call->place)
        call->place = l->text.place;
    call->notes_missing--;
    free(l);
}

static void expect_note(orderer *o, rille_nccl_request *call, int peer) {
    for (letter **link = &o->early; *link; link = &(*link)->next) {
        letter *l = *link;
        if (l->request.peer == peer && is_for(l, call)) {
            *link = l->next;
            read_letter(o, call, l);
            return;
        }
    }
    post_letter(o, peer, NULL);
}

static void begin_round(orderer *o, rille_nccl_request *call, int round) {
    const rille_nccl_communicator *communicator = call->communicator;
    call->round = round;
    if (round == PLACED) {
        o->last_place = call->place > o->last_place ? call->place : o->last_place;
        return;
    }
    call->place = round == PROPOSING ? ++o->last_place : 0;
    call->notes_missing = communicator->size - 1;
    note text = {call->name, call->signature, round, call->place, o->job->gpu, communicator->id, ""};
    memcpy(text.what, call->what, sizeof text.what);
    for (int member = 0; member < communicator->size; member++) {
        if (member != communicator->rank) {
            post_letter(o, communicator->members[member], &text);
            expect_note(o, call, communicator->members[member]);
        }
    }
}

// There is one receive for each note that is expected, so one that gets an early note is made up for.
static void deliver(orderer *o, letter *l) {
    for (rille_nccl_request *call = o->calls; call; call = call->next) {
        if (is_for(l, call)) {
            read_letter(o, call, l);
            return;
        }
    }
    l->next = o->early;
    o->early = l;
    post_letter(o, l->request.peer, NULL);
}

// Whether any letter has ended its way.
static bool collect_letters(orderer *o) {
    const rille_nccl_settings *settings = &o->job->settings;
    letter *ended = NULL;
    for (letter **link = &o->in_transit; *link;) {
        letter *l = *link;
        if (settings->mpi_is_done(settings->mpi, &l->request)) {
            *link = l->next;
            l->next = ended;
            ended = l;
        } else {
            link = &l->next;
        }
    }
    for (letter *l = ended, *next = NULL; l; l = next) {
        next = l->next;
        if (l->request.failure[0])
            fail_job(o->job, "MPI cannot reach rank %d: %s", l->request.peer, l->request.failure);
        if (l->request.kind == RILLE_MPI_RECV && !l->request.failure[0])
            deliver(o, l);
        else
            free(l);
    }
    return ended != NULL;
}

static bool comes_before(const rille_nccl_request *a, const rille_nccl_request *b) {
    return a->place != b->place ? a->place < b->place : memcmp(&a->name, &b->name, sizeof a->name) < 0;
}

// A proposed place can only rise, and later proposals are higher. So once the first call is placed, it stays first.
static rille_nccl_request *take_next_call(orderer *o) {
    rille_nccl_request **first = NULL;
    for (rille_nccl_request **link = &o->calls; *link; link = &(*link)->next) {
        if ((*link)->round != POSTING && (!first || comes_before(*link, *first)))
            first = link;
    }
    if (!first || (*first)->round != PLACED)
        return NULL;
    rille_nccl_request *call = *first;
    *first = call->next;
    return call;
}

// Takes over the new requests, and sleeps until there are some if it has no work. False when it is time to stop.
static bool take_news(orderer *o) {
    rille_nccl *job = o->job;
    bool is_idle = !o->calls && !o->in_transit;
    pthread_mutex_lock(&job->lock);
    while (is_idle && !job->posted.first && !job->is_closing && !job->has_failed)
        pthread_cond_wait(&job->has_news, &job->lock);
    request_queue news = job->posted;
    job->posted.first = NULL;
    pthread_mutex_unlock(&job->lock);
    if (job->has_failed || (is_idle && !news.first))
        return false;
    rille_nccl_request **end = &o->calls;
    while (*end)
        end = &(*end)->next;
    *end = news.first;
    for (rille_nccl_request *call = news.first; call; call = call->next)
        begin_round(o, call, POSTING);
    return true;
}

// After a failure the letters stay, since MPI may still write to them.
void *order_requests(void *argument) {
    rille_nccl *job = argument;
    orderer o = {.job = job};
    for (int polls = 0; take_news(&o); pause_polling(&polls)) {
        if (collect_letters(&o))
            polls = 0;
        for (rille_nccl_request *call = o.calls; call; call = call->next) {
            while (call->round != PLACED && call->notes_missing == 0)
                begin_round(&o, call, call->round + 1);
        }
        for (rille_nccl_request *call = NULL; (call = take_next_call(&o));)
            hand_over(job, &job->ordered, call);
    }
    pthread_mutex_lock(&job->lock);
    job->is_all_ordered = true;
    pthread_cond_broadcast(&job->has_news);
    pthread_mutex_unlock(&job->lock);
    return NULL;
}
