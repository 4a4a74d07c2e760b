// Constructors, destructors, exceptions, thread-local storage and streams.
#include "kernel.h"
#include <iostream>
#include <mutex>

#pragma omp begin declare target
extern "C" int __cxa_atexit(void (*)(void *), void *, void *);
extern "C" void *__dso_handle;
long stage, *log_to;
static void note(long digit) { *log_to = *log_to * 10 + digit; }
struct Object {
  Object() { stage = 1, __cxa_atexit([](void *) { note(1); }, nullptr, &__dso_handle); }
  ~Object() { note(2); }
} object;
static long once() {
  long value = 0;
  std::once_flag flag;
  std::call_once(flag, [&] { value = 9; });
  return value;
}
static void say(long value) { std::cout << "stream " << value << ';'; }
#pragma omp end declare target

extern "C" {
KERNEL(log_here) { log_to = (long *)a; }
KERNEL(stream) { say(a[0]); }
KERNEL(unwind) {
  try {
    throw 4L;
  } catch (long thrown) {
    a[0] = thrown, a[1] = once();
  }
}
}
