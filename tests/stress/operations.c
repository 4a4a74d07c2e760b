// The operations. Each is right whether its device or the host carries it out.
#include <dlfcn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stress.h"

#define COUNT(counter) __atomic_fetch_add(&(counter), 1, __ATOMIC_RELAXED)

enum { WORDS = 600 };
struct tally tally;
int first_refusing = SOUND;
static long counters[SOUND], increments[SOUND];
static long primes[8] = {2, 3, 5, 7, 11, 13, 17, 19};

static void private_region(int device, long value, int len) {
  long data[WORDS];
  for (int i = 0; i < len; i++) data[i] = value + i;
#pragma omp target device(device) map(tofrom : data[0 : len])
  for (int i = 0; i < len; i++) data[i] *= 3;
  for (int i = 0; i < len; i++) CHECK(data[i] == 3 * (value + i));
}

static void attached_data(int device, long value, int len) {
  long data[WORDS];
  struct { long addend, *data; } holder = {value, data};
#pragma omp target enter data device(device) map(to : holder) map(alloc : holder.data[0 : len])
  for (int i = 0; i < len; i++) data[i] = i;
#pragma omp target update device(device) to(data[0 : len])
#pragma omp target device(device)
  for (int i = 0; i < len; i++) holder.data[i] += holder.addend;
#pragma omp target exit data device(device) map(from : holder.data[0 : len]) map(release : holder)
  CHECK(holder.data == data);
  for (int i = 0; i < len; i++) CHECK(data[i] == value + i);
}

static void shared_data(int device) {
  long sum = 0, *counter = &counters[device];
#pragma omp target device(device) map(to : primes) map(tofrom : sum, counter[0 : 1])
  {
    for (int i = 0; i < 8; i++) sum += primes[i];
    COUNT(*counter);
  }
  CHECK(sum == 77);
  COUNT(increments[device]);
}

void check_shared_counters(void) { CHECK(memcmp(counters, increments, sizeof counters) == 0); }

static void round_trip(int first, int second, long value, int len) {
  long sent[WORDS], received[WORDS], size = len * sizeof(long), host = omp_get_initial_device();
  for (int i = 0; i < len; i++) sent[i] = value + i, received[i] = -1;
  void *here = omp_target_alloc(size, first), *there = omp_target_alloc(size, second);
  if (here && there && !omp_target_memcpy(here, sent, size, 0, 0, first, host) &&
      !omp_target_memcpy(there, here, size, 0, 0, second, first) &&
      !omp_target_memcpy(received, there, size, 0, 0, host, second)) {
    CHECK(memcmp(sent, received, size) == 0);
  } else {
    CHECK(first >= first_refusing || second >= first_refusing);
    COUNT(tally.refused);
  }
  omp_target_free(here, first);
  omp_target_free(there, second);
}

static void library(int device, long value) {
  char name[32];
  snprintf(name, sizeof name, "libplugin%ld.so", value % 3);
  void *handle = dlopen(name, RTLD_NOW);
  CHECK(handle);
  long (*add_number)(long, int) = dlsym(handle, "add_number");
  CHECK(add_number(value, device) == value + value % 3);
  CHECK(dlclose(handle) == 0);
  COUNT(tally.libraries);
}

// The child gets the right result, or the runtime stops it with status 1.
static void forked_child(int device, long value) {
  pid_t child = fork();
  if (child == 0) {
    alarm(60);
    long result = value;
#pragma omp target device(device) map(tofrom : result)
    result++;
    _exit(result == value + 1 ? 0 : 2);
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) < 2);
  COUNT(*(WEXITSTATUS(status) ? &tally.children_stopped : &tally.children_right));
}

void operate(unsigned *seed) {
  int choice = rand_r(seed) % 2000, device = rand_r(seed) % SOUND, len = 1 + rand_r(seed) % WORDS;
  long value = rand_r(seed);
  if (choice < 1) forked_child(device, value);
  else if (choice < 10) library(device, value);
  else if (choice < 500) private_region(device, value, len);
  else if (choice < 1000) attached_data(device, value, len);
  else if (choice < 1500) shared_data(device);
  else round_trip(value % DEVICES, rand_r(seed) % DEVICES, value, len);
}
