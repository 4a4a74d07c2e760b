// KERNEL(name) { ... } is a kernel with one argument: `a`, an array that the test reads and writes.
#define KERNEL(name)                                                                               \
  _Pragma("omp begin declare target") static void name##_body(volatile long *a);                   \
  _Pragma("omp end declare target") void name(long *a) {                                           \
    _Pragma("omp target is_device_ptr(a)") name##_body(a);                                         \
  }                                                                                                \
  static void name##_body(volatile long *a)
