// Has no `requires` directive. It is right whether or not its maps make copies, and says which they do.
#include <omp.h>
#include <stdio.h>

int *global;
#pragma omp declare target(global)

int main(void) {
  static int values[1000] = {1};
  global = values;
  int shared;
#pragma omp target data map(global[0 : 1000])
  {
    shared = omp_get_mapped_ptr(values, 0) == values;
    int *local = values;
#pragma omp target
    local[0] += 40;
  }
  // A variable that is declared for the device has a copy there in any case.
  int *on_device = NULL;
  omp_target_memcpy(&on_device, omp_get_mapped_ptr(&global, 0), sizeof global, 0, 0,
                    omp_get_initial_device(), 0);
  printf("%d %s %s\n", values[0], shared ? "shared" : "copied", on_device == values ? "host" : "device");
}
