// Unordered tasks run one after another on a thread, so their local variables share their addresses.
int main(void) {
  int wrong = 0;
#pragma omp parallel num_threads(2)
#pragma omp single
  for (int round = 0; round < 16; round++) {
#pragma omp task shared(wrong)
    {
      int local = round;
#pragma omp target nowait map(tofrom : local)
      local++;
#pragma omp taskwait
#pragma omp atomic
      wrong += local != round + 1;
    }
  }
  return wrong;
}
