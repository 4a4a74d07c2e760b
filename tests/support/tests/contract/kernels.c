// The suite's kernels, in plain C so that one source serves every kind of device.
#if defined __AMDGPU__
#define KERNEL __attribute__((amdgpu_kernel))
#elif defined __NVPTX__
#define KERNEL __attribute__((nvptx_kernel))
#else
#define KERNEL
#endif

long answer = 42;
char table[1000];

KERNEL void add(void *environment, long *out, const long *in, long addend) { *out = *in + addend; }

// Says that it is running, and ends only when it is answered.
KERNEL void meet(void *environment, volatile long *mine, volatile long *theirs) {
  *mine = 1;
  while (!*theirs) {
  }
}

KERNEL void crash(void *environment) { __builtin_trap(); }

#ifdef WITH_CONSTRUCTORS
#ifdef __x86_64__
#include <stdio.h>
#include <stdlib.h>

static void note(const char *what) {
  FILE *log = fopen(getenv("CONTRACT_LOG"), "a");
  fputs(what, log);
  fclose(log);
}
#else
static void note(const char *what) { *(volatile char *)table = *what; }
#endif

// A stand-in driver runs the host function that has the name of the compiler's kernel for these.
#ifdef INIT_FINI_PREFIX
void construct(void) __asm__(INIT_FINI_PREFIX "init");
void destruct(void) __asm__(INIT_FINI_PREFIX "fini");
#else
__attribute__((constructor)) void construct(void);
__attribute__((destructor)) void destruct(void);
#endif

void construct(void) { note("construct;"); }
void destruct(void) { note("destruct;"); }
#endif
