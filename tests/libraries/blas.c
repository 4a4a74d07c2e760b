// BLAS. `footprint.h` explains the test, but here the library itself gives the masks: an element is read if
// its value changes a result, and written if a call changes it.
#include <cblas.h>
#include <complex.h>

#define USUAL(i) 0
typedef double Element;
#include "footprint.h"

void dgemm_(), dgemv_(), daxpy_(), dtrsm_(), dspr_(), zherk_();
double ddot_();

static double result, first_outcome[65];
static Mask reads, writes;

// Each round but the first changes one element before the call. The last ends the search.
static int prepare(int round) {
  for (int i = 0; i < 64; i++) a[i] = 2 + i / 7.0 + 1000 * (i == round);
  result = 0;
  return round < 64;
}

static void compare(int round) {
  if (round < 0) {
    reads = writes = 0;
    for (int i = 0; i < 64; i++) writes |= (Mask)((first_outcome[i] = a[i]) != 2 + i / 7.0) << i;
    first_outcome[64] = result;
  }
  for (int i = 0; i < 64 && round >= 0; i++)
    if ((writes >> i & 1 && a[i] != first_outcome[i]) || result != first_outcome[64]) reads |= AT(round);
}

#define BLAS(...) for (int round = -1; prepare(round); compare(round++)) __VA_ARGS__; CALL(reads, writes, __VA_ARGS__)
#undef I
#define I(value) &(int){value}
#define D(value) &(double){value}

int main(int count, char **words) {
  if (count > 1) mode = words[1];
  double *x = a + 24, *y = a + 44;
  enum { R = CblasRowMajor, C = CblasColMajor, N = CblasNoTrans, T = CblasTrans, U = CblasUpper, L = CblasLower };

  BLAS(result = cblas_ddot(3, x, 2, y, -3));
  BLAS(result = ddot_(I(3), x, I(2), y, I(1)));
  BLAS(result = cblas_dznrm2(3, x, 2));
  BLAS(daxpy_(I(4), D(2), x, I(2), y, I(1)));
  BLAS(cblas_dcopy(3, x, 2, y, 3));
  BLAS(cblas_dswap(3, x, 2, y, 3));
  BLAS(cblas_zdscal(2, 3, x, 2));
  BLAS(cblas_drot(3, x, 2, y, 1, 0.6, 0.8));
  BLAS(dgemv_("t", I(2), I(3), D(1), a, I(4), x, I(1), D(0), y, I(2), 1));
  BLAS(cblas_dgemv(R, N, 2, 3, 1, a, 4, x, 1, 2, y, 2));
  BLAS(cblas_dgbmv(C, N, 4, 5, 1, 2, 1, a, 5, x, 1, 0, y, 1));
  BLAS(cblas_dgbmv(R, T, 4, 5, 1, 2, 1, a, 5, x, 1, 0, y, 1));
  BLAS(cblas_dsbmv(C, L, 4, 1, 1, a, 3, x, 1, 0, y, 1));
  BLAS(cblas_dspmv(R, U, 4, 1, a, x, 1, 0, y, 1));
  BLAS(cblas_dtbmv(C, U, N, CblasNonUnit, 4, 2, a, 4, x, 1));
  BLAS(cblas_dtpmv(C, L, N, CblasNonUnit, 4, a, x, 1));
  BLAS(cblas_dger(R, 2, 3, 1, x, 1, y, 2, a, 5));
  BLAS(dspr_("U", I(3), D(1), x, I(2), a, 1));
  BLAS(cblas_dsyr2(C, L, 3, 1, x, 1, y, 1, a, 4));
  BLAS(dgemm_("N", "T", I(2), I(3), I(4), D(1), a, I(3), x, I(4), D(0), y, I(3), 1, 1));
  BLAS(cblas_dgemm(R, T, N, 2, 3, 4, 1, a, 3, x, 4, 1, y, 5));
  BLAS(cblas_dgemm(C, N, N, 2, 3, 2, 1, a, 2, x, 2, 0, y, 2));
  BLAS(cblas_zgemm(C, N, N, 2, 2, 2, &(double complex){2}, a, 3, x, 3, &(double complex){0}, y, 3));
  BLAS(cblas_dsymm(C, CblasRight, U, 2, 3, 1, a, 4, x, 3, 0, y, 3));
  BLAS(cblas_dsyrk(R, L, T, 3, 2, 1, a, 4, 0, y, 4));
  BLAS(dtrsm_("L", "U", "N", "U", I(3), I(2), D(2), a, I(4), y, I(4), 1, 1, 1, 1));
  CALL(0, 0, cblas_daxpy(4, 0, x, 1, y, 1));
  CALL(RANGE(0, 4), RANGE(44, 2) | RANGE(48, 4), zherk_("U", "N", I(2), I(1), D(1), a, I(2), D(0), y, I(2), 1, 1));
}
