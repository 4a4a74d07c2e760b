// Checks that clauses can name all of a global whose type has padding that its entry leaves out.
#include "check.h"

typedef double triple __attribute__((ext_vector_type(3)));

long double single = 1, array[3] = {1, 1, 1}, linked = 1;
_Complex long double pair = 1;
struct { long double value; char tail; } record;
triple vector = {1, 1, 1};
#pragma omp declare target(single, array, pair, record, vector)
#pragma omp declare target link(linked)

int main(void) {
  single = array[2] = linked = pair = record.value = vector.z = 2;
#pragma omp target update to(present : single, array, pair, record, vector)
#pragma omp target map(always, tofrom : single, array, pair, record, vector, linked)
  single *= 2, array[2] *= 2, linked *= 2, pair += 2, record.value *= 2, vector.z *= 2;
  CHECK(single == 4 && array[2] == 4 && linked == 4);
  CHECK(pair == 4 && record.value == 4 && vector.z == 4);
  puts("ok");
}
