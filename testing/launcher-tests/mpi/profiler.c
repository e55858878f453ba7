// A profiler in a shared library that the program links, which comes after a preload in the search order.
#include <mpi.h>
#include <stdio.h>

static int calls;

int MPI_Barrier(MPI_Comm comm) {
    calls++;
    return PMPI_Barrier(comm);
}

int MPI_Finalize(void) {
    printf("the profiler saw %d barrier\n", calls);
    return PMPI_Finalize();
}
