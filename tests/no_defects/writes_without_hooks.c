// The C library overwrites bytes that were stale or undefined, on the host and on the device.
#include <math.h>
#include <stdio.h>
#include <string.h>

int main(void) {
  static int zeros[64], a[64], b[64];
  FILE *file = tmpfile();
  fwrite(zeros, sizeof zeros, 1, file);
  rewind(file);
#pragma omp target map(to : a) map(from : b)
  for (int i = 0; i < 64; i++) a[i] = i + 1;
  // The same values as before the kernel.
  if (fread(a, sizeof a, 1, file) != 1 || a[9] != 0) return 1;
  if (sscanf("5", "%d", &b[9]) != 1 || b[9] != 5) return 2;

  char text[16] = "abcdefgh", digits[8];
  double whole[1];
  int got = 0;
#pragma omp target map(to : text) map(alloc : digits, whole) map(tofrom : got)
  {
    memset(text, '-', 8);
    modf(3.5 + got, whole);
#ifdef __NVPTX__
    digits[0] = '0' + (int)whole[0];
#else
    snprintf(digits, sizeof digits, "%d", (int)whole[0]);
#endif
    got = digits[0];
  }
  snprintf(text, sizeof text, "a%dcdefgh", got - '0');
  return text[0] != 'a' || text[1] != '3' || text[7] != 'h';
}
