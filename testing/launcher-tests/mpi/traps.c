// What a correct MPI program may do, and a library in front of the MPI may get wrong.
#include <pthread.h>

#include "check.h"

static void sum_on(MPI_Comm comm, int times) {
    int members;
    MPI_Comm_size(comm, &members);
    EACH(round, times) {
        int sum = round;
        MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comm);
        CHECK(sum == round * members);
    }
}

// Rank 1 reaches each collective only after rank 0's MPI has moved on from inside it.
static void progress(void) {
    enum { LENGTH = 4 << 20 };
    char *data = calloc(LENGTH, 1);
    MPI_Request request;
    if (rank == 0) MPI_Isend(data, LENGTH, MPI_BYTE, 1, 0, WORLD, &request);
    if (rank == 1) MPI_Recv(data, LENGTH, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
    sum_on(WORLD, 1);
    if (rank == 0) MPI_Wait(&request, MPI_STATUS_IGNORE);

    if (rank == 0) MPI_Irecv(data, LENGTH, MPI_BYTE, 1, 0, WORLD, &request);
    if (rank == 1) usleep(50000), MPI_Ssend(data, LENGTH, MPI_BYTE, 0, 0, WORLD);
    MPI_Barrier(WORLD);
    if (rank == 0) MPI_Wait(&request, MPI_STATUS_IGNORE);

    MPI_Iallreduce(MPI_IN_PLACE, data, LENGTH, MPI_BYTE, MPI_BOR, WORLD, &request);
    if (rank == 1) MPI_Wait(&request, MPI_STATUS_IGNORE);
    sum_on(WORLD, 1);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    free(data);
}

static void addresses(void) {
    int value = rank == 0 ? 42 : 0, one = 1, all[MOST_RANKS] = {0};
    MPI_Aint address;
    MPI_Datatype absolute;
    MPI_Get_address(&value, &address);
    MPI_Type_create_hindexed(1, &one, &address, MPI_INT, &absolute);
    MPI_Type_commit(&absolute);
    MPI_Bcast(MPI_BOTTOM, 1, absolute, 0, WORLD);
    CHECK(value == 42);
    MPI_Type_free(&absolute);
    MPI_Bcast(NULL, 0, MPI_INT, 0, WORLD);

    // Programs often give the root's own block as its send buffer, which the standard forbids and most MPIs allow.
    all[rank] = rank + 1;
    MPI_Gather(&all[rank], 1, MPI_INT, all, 1, MPI_INT, 0, WORLD);
    EACH(peer, size) CHECK(rank > 0 || all[peer] == peer + 1);

    // Displacements may be negative.
    int counts[MOST_RANKS], starts[MOST_RANKS];
    EACH(peer, size) counts[peer] = 1, starts[peer] = -peer;
    MPI_Allgatherv(&rank, 1, MPI_INT, &all[size - 1], counts, starts, MPI_INT, WORLD);
    EACH(peer, size) CHECK(all[size - 1 - peer] == peer);
}

static int descriptors(void) {
    int open = 0;
    EACH(number, 1024) {
        int copy = dup(number);
        if (copy >= 0) open++, close(copy);
    }
    return open;
}

// Handles are used again, for communicators of other ranks. Each makes 15 collectives on the MPI, and 5 on Tutti.
static void communicators(void) {
    int before = 0;
    EACH(round, 20) {
        MPI_Comm comm;
        MPI_Comm_split(WORLD, rank == round % size, -rank, &comm);
        sum_on(comm, 20);
        MPI_Comm_free(&comm);
        if (round == 9) before = descriptors();
    }
    CHECK(descriptors() < before + 5);
}

static void *sum_on_own(void *comm) {
    sum_on(*(MPI_Comm *)comm, 100);
    return NULL;
}

static void threads(void) {
    MPI_Comm comms[3];
    pthread_t threads[3];
    EACH(at, 3) MPI_Comm_dup(WORLD, &comms[at]);
    EACH(at, 3) pthread_create(&threads[at], NULL, sum_on_own, &comms[(at + rank) % 3]);
    EACH(at, 3) pthread_join(threads[at], NULL);
    // One is left for MPI_Finalize.
    EACH(at, 2) MPI_Comm_free(&comms[at]);
}

static void keep_first(void *in, void *out, int *count, MPI_Datatype *type) {
    (void)type;
    memcpy(out, in, *count * sizeof(int));
}

static void others(void) {
    MPI_Op op;
    int value = rank + 7;
    MPI_Op_create(keep_first, 0, &op);
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, op, WORLD);
    CHECK(value == 7);
    MPI_Op_free(&op);

    MPI_Comm half, between;
    MPI_Comm_split(WORLD, rank == 0, 0, &half);
    MPI_Intercomm_create(half, 0, WORLD, rank == 0, 5, &between);
    EACH(round, 20) {
        int one = 1, sum;
        MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, between);
        CHECK(sum == (rank == 0 ? size - 1 : 1));
    }
    sum_on(MPI_COMM_SELF, 1);

    // The MPI reports a bad argument in its own way, and the communicator stays usable.
    int class;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Error_class(MPI_Bcast(&value, 1, MPI_INT, size, WORLD), &class);
    CHECK(class == MPI_ERR_ROOT);
    sum_on(WORLD, 1);
}

static int sum_at_the_end(MPI_Comm comm, int key, void *value, void *extra) {
    (void)comm, (void)key, (void)value, (void)extra;
    sum_on(WORLD, 2);
    return MPI_SUCCESS;
}

static void callback(void) {
    int key;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, sum_at_the_end, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
}

static void print_error(MPI_Comm *comm, int *code, ...) {
    char text[MPI_MAX_ERROR_STRING];
    int length, class;
    MPI_Error_string(*code, text, &length);
    MPI_Error_class(*code, &class);
    CHECK(*comm == WORLD && class == MPI_ERR_OTHER);
    printf("the handler got: %s\n", text);
}

static void mismatch(void) {
    MPI_Errhandler handler;
    float values[2] = {0};
    MPI_Comm_create_errhandler(print_error, &handler);
    MPI_Comm_set_errhandler(WORLD, handler);
    CHECK(MPI_Allreduce(MPI_IN_PLACE, values, rank == 1 ? 2 : 1, MPI_FLOAT, MPI_SUM, WORLD) != MPI_SUCCESS);
}

// Each call is like an earlier one, but for its buffers, the contents of its arrays, or what a handle stands for.
static void repeats(void) {
    enum { LONG = 1000 };
    static int memory[2][(MOST_RANKS + 1) * LONG];
    EACH(round, 200) {
        int *input = memory[round % 2], *output = memory[1 - round % 2] + round % 7;
        input[0] = output[0] = round;
        MPI_Allreduce(round % 3 ? input : MPI_IN_PLACE, output, 1, MPI_INT, MPI_SUM, WORLD);
        CHECK(output[0] == round * size);

        int counts[MOST_RANKS], starts[MOST_RANKS], root = round / 10 % size, most = round % 50 < 45 ? 2 : LONG;
        EACH(peer, size) counts[peer] = most - (peer + round / 2) % 2, starts[peer] = (peer + round / 4) % size * most;
        EACH(at, most) input[at] = rank + round + at;
        MPI_Allgatherv(input, counts[rank], MPI_INT, output, counts, starts, MPI_INT, WORLD);
        EACH(peer, size) EACH(at, counts[peer]) CHECK(output[starts[peer] + at] == peer + round + at);
        int *root_counts = rank == root ? counts : (int *)8, *root_starts = rank == root ? starts : (int *)8;
        EACH(at, most) input[at] = -1;
        MPI_Scatterv(output, root_counts, root_starts, MPI_INT, input, counts[rank], MPI_INT, root, WORLD);
        EACH(at, most) CHECK(input[at] == (at < counts[rank] ? rank + round + at : -1));
        EACH(at, most) input[at] = rank - at;
        MPI_Gatherv(input, counts[rank], MPI_INT, output, root_counts, root_starts, MPI_INT, root, WORLD);
        EACH(peer, size) EACH(at, counts[peer]) CHECK(rank != root || output[starts[peer] + at] == peer - at);

        MPI_Datatype run;
        MPI_Type_contiguous(1 + round % 3, MPI_INT, &run);
        MPI_Type_commit(&run);
        EACH(at, 4) input[at] = rank;
        MPI_Bcast(input, 1, run, 0, WORLD);
        EACH(at, 4) CHECK(input[at] == (at <= round % 3 ? 0 : rank));
        MPI_Type_free(&run);
    }
}

// Rank 1 comes once the file `go` exists.
static void late(void) {
    while (rank == 1 && access("go", F_OK)) usleep(10000);
    MPI_Barrier(WORLD);
}

int main(int argc, char **argv) {
    struct named_case cases[] = {
        {"progress", progress}, {"addresses", addresses}, {"communicators", communicators},
        {"threads", threads},   {"others", others},       {"callback", callback},
        {"mismatch", mismatch}, {"late", late},           {"repeats", repeats},
        {0},
    };
    return run_cases(argc, argv, cases);
}
