// A member function counts into its object, and all threads call it on the same one.
// finding: race
// needs: gpu check
// help: #pragma omp atomic
struct Tally {
  int hits = 0;

  void count(int weight) {
#ifdef FIXED
#pragma omp atomic
#endif
    hits += weight; // FAULT
  }
};

int main() {
  Tally tally;
#pragma omp target teams distribute parallel for map(tofrom : tally)
  for (int i = 0; i < 300; i++) tally.count(i % 3);
  return tally.hits != 300;
}
