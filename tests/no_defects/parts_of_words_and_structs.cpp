// Loads that use no value: those that set bit-fields, and those that copy a struct with unwritten members.
#include <new>
#include <optional>

struct Flags {
  unsigned low : 3, wide : 20, high : 1;
  Flags(unsigned value) : low(value), wide(value) {}
};
struct Tagged {
  char tag;
  double value;
};

int main() {
  alignas(Flags) char bytes[4 * sizeof(Flags)];
  Flags *flags = reinterpret_cast<Flags *>(bytes);
  Tagged tagged[4];
  std::optional<float> maybe[4];
  int sum = 0;
#pragma omp target map(from : flags[0 : 4], tagged, maybe, sum)
  {
    for (int i = 0; i < 4; i++) {
      new (flags + i) Flags(i);
      new (maybe + i) std::optional<float>();
      if ((tagged[i].tag = i & 1)) tagged[i].value = i, maybe[i] = i;
    }
#pragma omp flush
    int own = 0;
    for (int i = 0; i < 4; i++) {
      Tagged copy = tagged[i];
      auto other = maybe[i];
      own += (copy.tag ? int(copy.value) : 0) + int(other.value_or(0));
    }
    sum = own;
  }
  for (int i = 0; i < 4; i++) {
    flags[i].high = 1;
    Tagged copy = tagged[i];
    if (copy.tag) sum += int(copy.value);
    sum += flags[i].wide + flags[i].high;
  }
  // The kernel uses its copy as scratch, and the host then sets every field again.
#pragma omp target map(to : flags[0 : 1])
  flags->low = 7;
  flags->low = 0, flags->wide = 0, flags->high = 0;
  return sum + flags->low != 22;
}
