// A kernel adds to data that is only copied out.
// finding: uninitialized-read
// needs: gpu check
// compiler: gcc
// help: `copyin(a)` or `copy`
#ifdef FIXED
#define COPY copy
#else
#define COPY copyout
#endif

int main(void) {
  static int a[100];
#pragma acc parallel loop COPY(a)
  for (int i = 0; i < 100; i++) a[i] += i; // FAULT
  return a[9] != 9;
}
