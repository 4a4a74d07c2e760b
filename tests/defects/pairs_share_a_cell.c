// Only neighbouring iterations collide, so two threads that each take half of the loop never do.
// GCC gives each thread an even number of iterations in a row.
// finding: race
// needs: gpu check
// compiler: clang
// variable: cell
// help: #pragma omp atomic
int main(void) {
  static int cell[512];
#pragma omp target teams distribute parallel for map(tofrom : cell)
  for (int i = 0; i < 1024; i++) {
#ifdef FIXED
#pragma omp atomic
#endif
    cell[i / 2] += 1; // FAULT
  }
  return cell[9] != 2;
}
