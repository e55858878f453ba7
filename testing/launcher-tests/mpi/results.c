// Every collective's result against that of the MPI's own nonblocking form, which Tutti does not take.
#include "check.h"

#define BYTES (6 << 20)

// `ours` and `theirs` start alike, so that gaps, and what must stay untouched, are compared too.
static char *input, *ours, *theirs;
static size_t used;
static MPI_Request request;

static void fill(MPI_Datatype type, size_t bytes) {
    static unsigned seed;
    used = bytes;
    CHECK(bytes <= BYTES);
    if (!input) input = malloc(BYTES), ours = malloc(BYTES), theirs = malloc(BYTES), seed = rank;
    for (char *buffer = input; buffer; buffer = buffer == input ? ours : NULL) {
        // Small numbers, so that sums are exact, and there are zeros and ties.
        for (size_t at = 0; at < bytes / 4; at++) {
            int value = rand_r(&seed) % 7 - 3;
            if (type == MPI_FLOAT || type == MPI_C_FLOAT_COMPLEX || (type == MPI_FLOAT_INT && at % 2 == 0))
                ((float *)buffer)[at] = value | 1;
            else if (type == MPI_DOUBLE || type == MPI_C_DOUBLE_COMPLEX)
                ((double *)buffer)[at / 2] = value | 1;
            else if (type == MPI_DOUBLE_INT && at % 4 < 2)
                ((double *)buffer)[at / 2] = value;
            else if (type == MPI_DOUBLE_INT && at % 4 == 3)
                ((int *)buffer)[at] = 0;
            else if (type == MPI_C_BOOL)
                ((int *)buffer)[at] = rand_r(&seed) & 0x01010101;
            else
                ((int *)buffer)[at] = value;
        }
    }
    memcpy(theirs, ours, bytes);
}

// The arguments name the output `out`.
#define SAME(blocking, nonblocking, ...)                                         \
    do {                                                                         \
        char *out = ours;                                                        \
        CHECK(MPI_##blocking(__VA_ARGS__, WORLD) == MPI_SUCCESS);                \
        out = theirs;                                                            \
        CHECK(MPI_##nonblocking(__VA_ARGS__, WORLD, &request) == MPI_SUCCESS);   \
        MPI_Wait(&request, MPI_STATUS_IGNORE);                                   \
        CHECK(!memcmp(ours, theirs, used));                                      \
    } while (0)

static void reduce_all_ways(MPI_Datatype type, MPI_Op op, int count) {
    int counts[MOST_RANKS], root = count % size;
    MPI_Aint bound, extent;
    MPI_Type_get_extent(type, &bound, &extent);
    EACH(peer, size) counts[peer] = peer == 1 ? 0 : count + peer;
    size_t bytes = ((count + size) * size * extent + 15) / 16 * 16;
    EACH(in_place, 2) {
        const void *in = in_place ? MPI_IN_PLACE : (fill(type, bytes), input);
        fill(type, bytes);
        SAME(Allreduce, Iallreduce, in, out, count, type, op);
        fill(type, bytes);
        SAME(Reduce, Ireduce, rank == root ? in : input, rank == root ? out : NULL, count, type, op, root);
        // What rank 0 gets from a logical operation on one value is the MPI's choice.
        if (op != MPI_LAND && op != MPI_LOR && op != MPI_LXOR) {
            fill(type, bytes);
            SAME(Scan, Iscan, in, out, count, type, op);
            fill(type, bytes);
            used *= rank > 0;
            SAME(Exscan, Iexscan, in, out, count, type, op);
        }
        fill(type, bytes);
        used = in_place ? (size_t)(count * extent) : used;
        SAME(Reduce_scatter_block, Ireduce_scatter_block, in, out, count, type, op);
        fill(type, bytes);
        used = in_place ? (size_t)(counts[rank] * extent) : used;
        SAME(Reduce_scatter, Ireduce_scatter, in, out, counts, type, op);
    }
}

static void reductions(void) {
    MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_BAND, MPI_BOR, MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR};
    MPI_Datatype integers[] = {MPI_INT, MPI_UNSIGNED, MPI_LONG, MPI_LONG_LONG, MPI_INT32_T, MPI_INT64_T};
    EACH(op, 10) reduce_all_ways(integers[op % 6], ops[op], 3);
    EACH(op, 4) reduce_all_ways(op % 2 ? MPI_FLOAT : MPI_DOUBLE, ops[op], 5);
    EACH(op, 3) reduce_all_ways(MPI_C_BOOL, ops[7 + op], 9);
    MPI_Datatype pairs[] = {MPI_2INT, MPI_FLOAT_INT, MPI_DOUBLE_INT};
    EACH(pair, 6) reduce_all_ways(pairs[pair / 2], pair % 2 ? MPI_MINLOC : MPI_MAXLOC, 40);
    reduce_all_ways(MPI_SHORT, MPI_MIN, 4);
    reduce_all_ways(MPI_UNSIGNED_CHAR, MPI_MAX, 4);
    reduce_all_ways(MPI_BYTE, MPI_BXOR, 7);
    reduce_all_ways(MPI_C_FLOAT_COMPLEX, MPI_SUM, 3);
    reduce_all_ways(MPI_C_DOUBLE_COMPLEX, MPI_SUM, 3);
    reduce_all_ways(MPI_DOUBLE, MPI_SUM, 0);
    reduce_all_ways(MPI_DOUBLE, MPI_SUM, 70001);
}

// Each kind holds two integers: plainly, with a gap, and in reverse order without a gap.
static MPI_Datatype two_integers(int kind) {
    MPI_Datatype type;
    int lengths[] = {1, 1}, reversed[] = {1, 0};
    if (kind % 3 == 0) MPI_Type_contiguous(2, MPI_INT, &type);
    if (kind % 3 == 1) MPI_Type_vector(2, 1, 2, MPI_INT, &type);
    if (kind % 3 == 2) MPI_Type_indexed(2, lengths, reversed, MPI_INT, &type);
    MPI_Type_commit(&type);
    return type;
}

static void move_all_ways(MPI_Datatype sent, MPI_Datatype got, int n, int root) {
    int counts[MOST_RANKS], starts[MOST_RANKS], mutual[MOST_RANKS], offsets[MOST_RANKS];
    MPI_Datatype types[MOST_RANKS], other_types[MOST_RANKS];
    EACH(peer, size) {
        counts[peer] = peer == 1 ? 0 : n + peer;
        mutual[peer] = (peer + rank) % 3 ? n + peer + rank : 0;
        // Backwards, with gaps.
        starts[peer] = (size - 1 - peer) * (n + 2 * size);
        offsets[peer] = 12 * starts[peer];
        types[peer] = peer % 2 ? sent : got;
        other_types[peer] = peer % 2 ? got : sent;
    }
    size_t bytes = 12 * (size_t)size * (n + 2 * size);
    int is_root = rank == root;
    // Only the root's are significant.
    const int *root_counts = is_root ? counts : NULL, *root_starts = is_root ? starts : NULL;
    MPI_Datatype root_got = is_root ? got : MPI_DATATYPE_NULL, root_sent = is_root ? sent : MPI_DATATYPE_NULL;
    EACH(in_place, 2) {
        fill(MPI_INT, bytes);
        const void *in = in_place ? MPI_IN_PLACE : input;
        const void *own = is_root ? in : input, *all = is_root ? input : NULL;
        int stays = in_place && is_root;
        SAME(Bcast, Ibcast, out, n, got, root);
        SAME(Allgather, Iallgather, in, n, sent, out, n, got);
        fill(MPI_INT, bytes);
        SAME(Alltoall, Ialltoall, in, n, sent, out, n, got);
        SAME(Gather, Igather, own, n, sent, is_root ? out : NULL, is_root ? n : -1, root_got, root);
        SAME(Scatter, Iscatter, all, is_root ? n : -1, root_sent, stays ? MPI_IN_PLACE : out, n, got, root);
        // Twice, since a plan that is used again runs in another way.
        EACH(again, 2) {
            fill(MPI_INT, bytes);
            SAME(Allgatherv, Iallgatherv, in, counts[rank], sent, out, counts, starts, got);
            fill(MPI_INT, bytes);
            SAME(Gatherv, Igatherv, own, counts[rank], sent, out, root_counts, root_starts, root_got, root);
            SAME(Scatterv, Iscatterv, all, root_counts, root_starts, root_sent, stays ? MPI_IN_PLACE : out, counts[rank],
                 got, root);
            // Open MPI 4 gets this wrong in place, so the MPI works from a copy.
            if (in_place) memcpy(input, ours, bytes);
            SAME(Alltoallv, Ialltoallv, out == ours ? in : input, mutual, starts, in_place ? got : sent, out, mutual,
                 starts, got);
        }
        fill(MPI_INT, bytes);
        if (!in_place) SAME(Alltoallw, Ialltoallw, in, mutual, offsets, types, out, mutual, offsets, other_types);
    }
}

// The ranks describe the same data by different types.
static void moves(void) {
    int counts[] = {1, 0, 300, 40000};
    EACH(kind, 4) {
        MPI_Datatype sent = two_integers(rank + kind), got = two_integers(2 * rank + kind / 2);
        move_all_ways(sent, got, counts[kind], kind % size);
        move_all_ways(MPI_2INT, MPI_2INT, counts[kind], kind % size);
        MPI_Type_free(&sent);
        MPI_Type_free(&got);
    }
    MPI_Barrier(WORLD);
}

int main(int argc, char **argv) {
    return run_cases(argc, argv, (struct named_case[]){{"reductions", reductions}, {"moves", moves}, {0}});
}
