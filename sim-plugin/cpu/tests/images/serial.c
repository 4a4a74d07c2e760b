// Kernels that need no libomp.
#include "kernel.h"
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#pragma omp begin declare target
long counter = 5, zeros[1000];
const long constant = 7;
void *__llvm_omp_indirect_call_lookup(void *);
void *omp_target_alloc(size_t, int);
static long twice(long x) { return 2 * x; }
static long descend(long n) {
  volatile char frame[1 << 16];
  __asm__("" : : "r"(frame) : "memory"); // Keeps the whole array.
  frame[0] = 1;
  return n ? descend(n - 1) + frame[0] : 0;
}
#pragma omp end declare target

KERNEL(count) { a[0] = ++counter + zeros[999]; }
KERNEL(peek) { a[0] = *(volatile char *)a[0]; }
KERNEL(poke) { *(volatile char *)a[0] = 1; }
KERNEL(identify_process) { a[0] = getpid(), a[1] = getppid(); }
KERNEL(recurse) { a[0] = descend(a[0]); }
KERNEL(divide) { a[0] = a[1] / a[0]; }
KERNEL(trap) { __builtin_trap(); }
KERNEL(fail) { printf("partial"), assert(a[0]); }
KERNEL(leave) { exit(3); }
KERNEL(host_only) { omp_target_alloc(1, 0); }
KERNEL(print) { printf("kernel %ld;", a[0]); }
KERNEL(address_of_twice) { a[0] = (long)twice; }
KERNEL(call_raw) { a[0] = ((long (*)(long))a[0])(21); }
KERNEL(call_looked_up) { a[0] = ((long (*)(long))__llvm_omp_indirect_call_lookup((void *)a[0]))(21); }

// Waits until a[1] kernels have arrived.
KERNEL(meet) {
  __atomic_add_fetch(&a[0], 1, __ATOMIC_SEQ_CST);
  while (a[0] < a[1]) usleep(100);
}

// Says that it has started, and reads the byte at the address that it is then given.
KERNEL(peek_later) {
  __atomic_store_n(&a[0], 1, __ATOMIC_SEQ_CST);
  while (!__atomic_load_n(&a[1], __ATOMIC_SEQ_CST)) usleep(100);
  a[0] = *(volatile unsigned char *)a[1];
}

#define TEN(f, p) f(p##0) f(p##1) f(p##2) f(p##3) f(p##4) f(p##5) f(p##6) f(p##7) f(p##8) f(p##9)
#define ALL(f) TEN(f, x) TEN(f, y) TEN(f, z)
#define PARAMETER(name) , long name
#define STORE(name) *a++ = name;
void many_arguments(long *a ALL(PARAMETER)) {
#pragma omp target is_device_ptr(a)
  { ALL(STORE) }
}
