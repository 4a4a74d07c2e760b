// The maths functions give on the device what they give on the host, to within rounding.
#include "../../programs/check.h"
#include <math.h>
#include <omp.h>

#define POINTS 64
#define RESULTS 32

#define ONE(name) wide[k] = name(x), narrow[k++] = name##f(x);
#define TWO(name) wide[k] = name(x, y), narrow[k++] = name##f(x, y);

#pragma omp declare target
static void evaluate(int point, double *wide, float *narrow) {
  double x = (point + 1) / (POINTS + 2.0), y = 1.25 + point;
  int k = 0;
  ONE(sin) ONE(cos) ONE(tan) ONE(asin) ONE(acos) ONE(atan) ONE(sinh) ONE(cosh) ONE(tanh) ONE(atanh)
  ONE(exp) ONE(exp2) ONE(expm1) ONE(log) ONE(log2) ONE(log10) ONE(log1p) ONE(sqrt) ONE(cbrt)
  ONE(erf) ONE(erfc) ONE(tgamma) ONE(floor) ONE(ceil) ONE(round) ONE(fabs)
  TWO(atan2) TWO(hypot) TWO(fmod) TWO(fmin) TWO(fmax) TWO(copysign)
}
#pragma omp end declare target

int main(void) {
  static double wide[POINTS][RESULTS];
  static float narrow[POINTS][RESULTS];
  int on_host = 0;
#pragma omp target teams distribute parallel for map(from : wide, narrow) reduction(| : on_host)
  for (int point = 0; point < POINTS; point++) {
    evaluate(point, wide[point], narrow[point]);
    on_host |= omp_is_initial_device();
  }
  CHECK(!on_host);
  for (int point = 0; point < POINTS; point++) {
    double host_wide[RESULTS];
    float host_narrow[RESULTS];
    evaluate(point, host_wide, host_narrow);
    for (int k = 0; k < RESULTS; k++) {
      CHECK(fabs(wide[point][k] - host_wide[k]) <= 1e-14 * fabs(host_wide[k]));
      CHECK(fabs(narrow[point][k] - host_narrow[k]) <= 1e-5 * fabs(host_narrow[k]));
    }
  }
  puts("ok");
}
