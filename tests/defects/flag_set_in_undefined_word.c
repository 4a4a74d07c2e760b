// Unlike the setting of a bit-field, `|=` means to keep the other bits, and nothing has written those.
// finding: uninitialized-read
// needs: check
// help: use `map(tofrom: flags)`
#ifdef FIXED
#define HOW tofrom
#else
#define HOW from
#endif

int main(void) {
  unsigned flags[2] = {0};
#pragma omp target map(HOW : flags)
  flags[1] |= 4; // FAULT
  return flags[1] != 4;
}
