// What the MPI test programs share. Each runs the case that its argument names, and prints "rank R of N is done".
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define MOST_RANKS 8
#define CHECK(holds)                                                               \
    do {                                                                           \
        if (!(holds)) {                                                            \
            fprintf(stderr, "rank %d, line %d: not %s\n", rank, __LINE__, #holds); \
            MPI_Abort(WORLD, 3);                                                   \
        }                                                                          \
    } while (0)
#define EACH(index, end) for (int index = 0; index < (end); index++)

static int rank, size;

struct named_case {
    const char *name;
    void (*run)(void);
};

// Runs the cases that the arguments name.
static int run_cases(int argc, char **argv, const struct named_case *cases) {
    int provided, found = 0;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    CHECK(provided == MPI_THREAD_MULTIPLE && size <= MOST_RANKS);
    for (int at = 1; at < argc; at++)
        for (const struct named_case *it = cases; it->name; it++)
            if (!strcmp(argv[at], it->name)) {
                it->run();
                found++;
            }
    CHECK(found == argc - 1);
    MPI_Finalize();
    printf("rank %d of %d is done\n", rank, size);
    return 0;
}
