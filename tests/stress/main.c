// Many threads on many devices: `main OPERATIONS [SEED]`. See docs/verification.md.
#include <pthread.h>
#include <unistd.h>

#include "stress.h"

enum { THREADS = 64, ROUNDS = 10, WARM_ROUNDS = 3, LOSING_ROUND = 5, ROUND_SECONDS = 300 };

static long per_round;
static unsigned seeds[THREADS];
static pthread_barrier_t gate;

static void *work(void *seed) {
  for (int round = 0; round < ROUNDS; round++) {
    pthread_barrier_wait(&gate);
    for (long i = 0; i < per_round; i++) operate(seed);
    pthread_barrier_wait(&gate);
  }
  // The threads stay for the last measurement.
  pthread_barrier_wait(&gate);
  return NULL;
}

// An allocation of this size sets off the fault that loses the device: see faults.toml.
static void lose(int device) { CHECK(!omp_target_alloc(FATAL_SIZE, device)); }

static void show(const char *when, struct usage it) {
  printf("%s: heap %ld KiB, private %ld KiB, devices' private %ld KiB, %ld descriptors, "
         "%ld processes\n",
         when, it.heap_kib, it.private_kib, it.devices_private_kib, it.descriptors, it.processes);
}

int main(int count, char **arguments) {
  CHECK(count > 1 && omp_get_num_devices() == DEVICES);
  per_round = (atol(arguments[1]) + THREADS * ROUNDS - 1) / (THREADS * ROUNDS);
  pthread_t threads[THREADS];
  pthread_barrier_init(&gate, NULL, THREADS + 1);
  for (int i = 0; i < THREADS; i++) {
    seeds[i] = (count > 2 ? atoi(arguments[2]) : 0) * THREADS + i;
    CHECK(pthread_create(&threads[i], NULL, work, &seeds[i]) == 0);
  }

  struct usage warm;
  for (int round = 0; round < ROUNDS; round++) {
    alarm(ROUND_SECONDS);
    if (round == WARM_ROUNDS) warm = measure();
    bool is_losing = round == LOSING_ROUND;
    if (is_losing) lose(LOST_WHILE_IDLE);
    first_refusing = is_losing ? LOST_WHILE_IDLE : SOUND;
    pthread_barrier_wait(&gate);
    if (is_losing) usleep(5000), lose(LOST_IN_USE);
    pthread_barrier_wait(&gate);
    check_shared_counters();
  }
  struct usage last = measure();
  pthread_barrier_wait(&gate);
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);

  printf("%ld operations: %ld refused, %ld with a library; children: %ld right, %ld stopped\n",
         per_round * THREADS * ROUNDS, tally.refused, tally.libraries, tally.children_right,
         tally.children_stopped);
  show("warm", warm);
  show("last", last);
  CHECK(tally.refused > 0 && tally.libraries > 0);
  CHECK(last.descriptors <= warm.descriptors && last.processes == 2 * DEVICES);
  CHECK(last.heap_kib < warm.heap_kib + 512 && last.private_kib < warm.private_kib + 4096);
  CHECK(last.devices_private_kib < warm.devices_private_kib + 4096);
  // All of a device's memory can be had only if none has leaked.
  for (int device = 0; device < LOST_WHILE_IDLE; device++)
    CHECK(omp_target_alloc(CAPACITY, device));
  puts("ok");
}
