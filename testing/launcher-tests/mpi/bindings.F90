! Six collectives through one of Fortran's three bindings, which BINDING picks.
program bindings
#if BINDING == 2
  use mpi
#elif BINDING == 3
  use mpi_f08
#endif
  implicit none
#if BINDING == 1
  include 'mpif.h'
#endif
  integer :: error, rank, ranks, peer, all(8)
  double precision :: total, pair(2)
  complex :: number
  logical :: is_any

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)

  total = rank + 1
  call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, error)
  if (total /= ranks * (ranks + 1) / 2) error stop 'sum'

  number = cmplx(1, -2)
  call MPI_Allreduce(MPI_IN_PLACE, number, 1, MPI_COMPLEX, MPI_SUM, MPI_COMM_WORLD, error)
  if (number /= cmplx(ranks, -2 * ranks)) error stop 'complex sum'

  is_any = rank == 1
  call MPI_Allreduce(MPI_IN_PLACE, is_any, 1, MPI_LOGICAL, MPI_LOR, MPI_COMM_WORLD, error)
  if (.not. is_any) error stop 'or'

  ! All but rank 0 tie, and the last has the lowest index.
  pair = [dble(min(rank, 1)), -0.5d0 * rank]
  call MPI_Allreduce(MPI_IN_PLACE, pair, 1, MPI_2DOUBLE_PRECISION, MPI_MAXLOC, MPI_COMM_WORLD, error)
  if (any(pair /= [1d0, -0.5d0 * (ranks - 1)])) error stop 'maxloc'

  call MPI_Allgather(rank, 1, MPI_INTEGER, all, 1, MPI_INTEGER, MPI_COMM_WORLD, error)
  if (any(all(:ranks) /= [(peer, peer = 0, ranks - 1)])) error stop 'allgather'

  call MPI_Barrier(MPI_COMM_WORLD, error)
  call MPI_Finalize(error)
  print '(a, i0, a, i0, a)', 'rank ', rank, ' of ', ranks, ' is done'
end program
