// Every thread raises one maximum.
// finding: race
// needs: gpu check
// variable: largest
// help: reduction(max: largest)
#include <vector>

#ifdef FIXED
#define LARGEST reduction(max : largest)
#else
#define LARGEST
#endif

template <class T> T largest_of(const T *values, int count) {
  T largest = 0;
#pragma omp target teams distribute parallel for map(to : values[0 : count]) map(largest) LARGEST
  for (int i = 0; i < count; i++) {
    if (values[i] > largest) largest = values[i]; // FAULT
  }
  return largest;
}

int main() {
  std::vector<int> values(500);
  for (int i = 0; i < 500; i++) values[i] = i;
  return largest_of(values.data(), 500) != 499;
}
