/* The MPI side of compare.py: an in-place f32 sum of each size given, by the method of
   `noderun bench`. Rank 0 prints one JSON line for each. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define BATCHES 7
#define BATCH_SECONDS 0.03
#define WARM_UP_CALLS 2

static double slowest_seconds_per_call(float *values, int count, long calls) {
  MPI_Barrier(MPI_COMM_WORLD);
  const double begun = MPI_Wtime();
  for (long call = 0; call < calls; ++call) {
    MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
  const double own = (MPI_Wtime() - begun) / (double)calls;
  double slowest = 0;
  MPI_Allreduce(&own, &slowest, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return slowest;
}

static double median_seconds(float *values, int count) {
  slowest_seconds_per_call(values, count, WARM_UP_CALLS);
  const double guess = slowest_seconds_per_call(values, count, WARM_UP_CALLS);
  double sorted[BATCHES] = {0};
  for (int done = 0; done < BATCHES; ++done) {
    const double time = slowest_seconds_per_call(values, count, 1 + (long)(BATCH_SECONDS / guess));
    int place = done;
    for (; place > 0 && sorted[place - 1] > time; --place) sorted[place] = sorted[place - 1];
    sorted[place] = time;
  }
  return sorted[BATCHES / 2];
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (int word = 1; word < argc; ++word) {
    const size_t count = strtoul(argv[word], NULL, 10) / sizeof(float);
    float *values = calloc(count, sizeof(float));
    if (values == NULL) return MPI_Abort(MPI_COMM_WORLD, 1);
    for (size_t index = 0; index < count; ++index) values[index] = 1;
    const double micros = 1e6 * median_seconds(values, (int)count);
    if (rank == 0) printf("{\"bytes\": %s, \"time_us\": %f}\n", argv[word], micros);
    free(values);
  }
  return MPI_Finalize();
}
