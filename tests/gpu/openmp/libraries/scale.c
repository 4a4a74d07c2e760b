#pragma omp declare target
int factor = 1;

// The loop is shared by the threads of another file's kernel.
void scale(int *values, int count) {
#pragma omp for
  for (int i = 0; i < count; i++)
    values[i] += factor * i;
}
#pragma omp end declare target
