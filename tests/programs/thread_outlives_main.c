// Checks that a thread can still offload after the main thread has ended, and that the program ends with it.
#include "check.h"
#include <pthread.h>

static pthread_t main_thread;

static int sum_on(int device) {
  int sum = 0;
#pragma omp target teams distribute parallel for num_teams(4) device(device) reduction(+ : sum)
  for (int i = 0; i < 100; i++) sum += i;
  return sum;
}

static void *work(void *started) {
  CHECK(sum_on(0) == 4950);
  pthread_barrier_wait(started);
  pthread_join(main_thread, NULL);
  CHECK(sum_on(omp_get_num_devices() - 1) == 4950);
  puts("ok");
  return NULL;
}

int main(void) {
  static pthread_barrier_t started;
  pthread_t thread;
  main_thread = pthread_self();
  pthread_barrier_init(&started, NULL, 2);
  CHECK(sum_on(0) == 4950 && pthread_create(&thread, NULL, work, &started) == 0);
  pthread_barrier_wait(&started);
  pthread_exit(NULL);
}
