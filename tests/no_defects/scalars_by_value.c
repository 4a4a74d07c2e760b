// Kernels change their own copies of scalars, and none leaves a result there that the host wants.
static void reset(int *value) { *value = 0; }

int main(void) {
  int a[4] = {0}, count = 4, temporary = 7, unread = 0, own = 5;
#pragma omp target
  while (count--) a[count] = temporary = count + temporary % 2;
#pragma omp target
  unread = 1;
  reset(&unread);
#pragma omp target firstprivate(own)
  own = 6;
  return count + temporary + unread + own != 16;
}
