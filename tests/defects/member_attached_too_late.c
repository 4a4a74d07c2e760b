// A struct and its array are both on the device, but no construct has attached the one to the other.
// finding: host-pointer-on-device
// needs: run
// help: `s.a` was not attached
int main(void) {
  int data[4] = {1, 2, 3, 4}, last = 0;
  struct { int *a; } s = {data};
#pragma omp target enter data map(to : s)
#ifdef FIXED
#pragma omp target enter data map(to : s.a[0 : 4])
#else
#pragma omp target enter data map(to : data)
#endif
#pragma omp target map(from : last)
  last = s.a[3]; // FAULT
  return last != 4;
}
