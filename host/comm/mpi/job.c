#include "host/comm/mpi/job.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

// Requests that must keep their order. Only the first is under way, so a look costs the same however many there are.
typedef struct mpi_lane {
    mpi_transfer first;
    rille_mpi_request *last;
    struct mpi_lane *next;
} mpi_lane;

static int add_group(mpi_job *job, MPI_Comm ranks) {
    mpi_group **groups = realloc(job->groups, (size_t)(job->group_count + 1) * sizeof(void *));
    if (groups)
        job->groups = groups;
    mpi_group *group = groups ? malloc(sizeof *group) : NULL;
    if (!group)
        return MPI_ERR_NO_MEM;
    *group = (mpi_group){.ranks = ranks};
    groups[job->group_count++] = group;
    MPI_Comm_rank(ranks, &group->rank);
    MPI_Comm_size(ranks, &group->size);
    return MPI_Comm_set_errhandler(ranks, MPI_ERRORS_RETURN);
}

// This blocks, but the members have just exchanged their ranks, so all of them are about to call it.
static int add_subgroup(mpi_job *job, mpi_transfer *t) {
    MPI_Group all = MPI_GROUP_NULL, members = MPI_GROUP_NULL;
    MPI_Comm ranks = MPI_COMM_NULL;
    t->is_over = true;
    int status = MPI_Comm_group(t->group->ranks, &all);
    if (status != MPI_SUCCESS)
        return status;
    status = MPI_Group_incl(all, t->request->count, t->request->from, &members);
    if (status == MPI_SUCCESS) {
        status = MPI_Comm_create_group(t->group->ranks, members, 0, &ranks);
        MPI_Group_free(&members);
    }
    MPI_Group_free(&all);
    t->request->group = job->group_count;
    return status == MPI_SUCCESS ? add_group(job, ranks) : status;
}

const char *job_join(mpi_job *job) {
    int was_initialised = 0, level = 0;
    if (MPI_Initialized(&was_initialised) != MPI_SUCCESS || was_initialised)
        return "MPI was started before in this process";
    if (MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &level) != MPI_SUCCESS || level < MPI_THREAD_SERIALIZED)
        return "MPI does not start, or allows no second thread";
    MPI_Comm staff = MPI_COMM_NULL;
    if (add_group(job, MPI_COMM_WORLD) != MPI_SUCCESS || MPI_Comm_dup(MPI_COMM_WORLD, &staff) != MPI_SUCCESS ||
        add_group(job, staff) != MPI_SUCCESS)
        return "MPI makes no group of all ranks";
    job->roll.answers = calloc((size_t)job->groups[RILLE_MPI_WORLD]->size, sizeof(rille_mpi_state));
    return job->roll.answers ? NULL : "out of memory";
}

static void end(rille_mpi_request *r, int status, rille_mpi_request **done) {
    if (status != MPI_SUCCESS) {
        char text[MPI_MAX_ERROR_STRING] = "";
        int length = 0;
        MPI_Error_string(status, text, &length);
        snprintf(r->failure, sizeof r->failure, "%s", text);
    }
    r->next = *done;
    *done = r;
}

static bool is_collective(const rille_mpi_request *r) {
    return r->kind != RILLE_MPI_SEND && r->kind != RILLE_MPI_RECV && r->kind != RILLE_MPI_ROLL_CALL;
}

static bool share_lane(const rille_mpi_request *a, const rille_mpi_request *b) {
    return a->group == b->group && (is_collective(a) ? is_collective(b) : a->kind == b->kind && a->peer == b->peer);
}

void job_add(mpi_job *job, rille_mpi_request *request, rille_mpi_request **done) {
    mpi_lane **link = &job->lanes;
    while (*link && !share_lane((*link)->last, request))
        link = &(*link)->next;
    request->next = NULL;
    if (*link) {
        (*link)->last->next = request;
        (*link)->last = request;
    } else if ((*link = malloc(sizeof(mpi_lane)))) {
        **link = (mpi_lane){.first = {.request = request, .group = job->groups[request->group]}, .last = request};
    } else {
        end(request, MPI_ERR_NO_MEM, done);
    }
}

bool job_advance(mpi_job *job, rille_mpi_request **done) {
    bool has_moved = false;
    for (mpi_lane **link = &job->lanes; *link;) {
        mpi_lane *lane = *link;
        mpi_transfer *t = &lane->first;
        int status = t->request->kind == RILLE_MPI_SUBGROUP    ? add_subgroup(job, t)
                     : t->request->kind == RILLE_MPI_ROLL_CALL ? roll_advance(&job->roll, t, &has_moved)
                                                               : transfer_advance(t, &has_moved);
        if (status != MPI_SUCCESS || t->is_over) {
            rille_mpi_request *next = t->request->next;
            end(t->request, status, done);
            *t = (mpi_transfer){.request = next, .group = t->group};
            has_moved = true;
        }
        if (t->request) {
            link = &lane->next;
        } else {
            *link = lane->next;
            free(lane);
        }
    }
    return has_moved;
}

void job_leave(mpi_job *job, int abort_status) {
    if (abort_status > 0)
        job_abort_at_exit(abort_status, job->group_count == 0);
    else if (abort_status == 0 && job->group_count > 0)
        MPI_Finalize();
    for (mpi_lane *lane = job->lanes, *next = NULL; lane; lane = next) {
        next = lane->next;
        free(lane);
    }
    for (int i = 0; i < job->group_count; i++) {
        free(job->groups[i]->scratch);
        free(job->groups[i]);
    }
    free(job->groups);
    free(job->roll.answers);
}

// MPI is the whole process's, and so are these.
static int exit_status;
static bool can_abort;

// An abort would add a long paragraph to the rank's message. Open MPI 4 has a switch for that; 5 has only the pointer
// to the function that prints it.
extern bool orte_execute_quiet __attribute__((weak));
extern int (*opal_show_help)(const char *file, const char *topic, int has_header, ...) __attribute__((weak));

static int show_nothing(const char *file, const char *topic, int has_header, ...) {
    (void)file;
    (void)topic;
    (void)has_header;
    return 0;
}

static void abort_job(void) {
    fflush(NULL);
    if (can_abort) {
        usleep(100000); // for the launcher to pass on what the ranks printed last
        if (&orte_execute_quiet)
            orte_execute_quiet = true;
        else if (&opal_show_help)
            opal_show_help = show_nothing;
        MPI_Abort(MPI_COMM_WORLD, exit_status);
    }
    _exit(exit_status); // or libraries would be torn down under the thread that is stuck
}

void job_abort_at_exit(int status, bool stuck) {
    exit_status = status;
    can_abort = !stuck;
    atexit(abort_job);
}
