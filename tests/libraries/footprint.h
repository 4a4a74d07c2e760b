// Tests which elements of `a` the checker takes a library's call to read and to write.
//
// Each `CALL` gives the two sets as masks. Before the call, a kernel makes every element stale that is not
// to be read. Afterwards the host reads what was to be written, and a kernel reads the rest. The calls write
// the values that were there, so only a hook can know of it. Nothing must be found, unless the program is
// given `first` or `last`: that element of each call's reads is then stale too, and each call is found.
//
// The program defines `Element`, and `USUAL(i)`, the value of an element.
#include <stdint.h>
#include <string.h>

typedef uint64_t Mask;
#define RANGE(start, len) (((((Mask)1) << (len)) - 1) << (start))
#define AT(index) RANGE(index, 1)

static Element a[64];
static const char *mode = "";
static volatile Element sink;

static void make_stale(Mask reads) {
  Mask stale = ~reads;
  if (reads && !strcmp(mode, "first")) stale |= AT(__builtin_ctzll(reads));
  if (reads && !strcmp(mode, "last")) stale |= AT(63 - __builtin_clzll(reads));
  for (int i = 0; i < 64; i++) a[i] = USUAL(i);
#pragma omp target enter data map(to : a)
#pragma omp target
  for (int i = 0; i < 64; i++)
    if (stale >> i & 1) a[i] = 99;
}

static void use_both_copies(Mask writes) {
  Element sum = 0;
  for (int i = 0; i < 64; i++)
    if (writes >> i & 1) sink = a[i];
#pragma omp target map(sum)
  for (int i = 0; i < 64; i++)
    if (!(writes >> i & 1)) sum += a[i];
#pragma omp target exit data map(from : a)
}

#define CALL(reads, writes, ...) make_stale(reads), (void)(__VA_ARGS__), use_both_copies(writes)
