// A member function's kernel gets the object, but not what a member of its base points to.
// finding: host-pointer-on-device
// needs: run
// help: add `map(grid, grid.cells[0:n])`
// n: 8
struct Grid {
  int size;
  double *cells;
};
struct Base {
  long id = 1;
  Grid grid{8, new double[8]()};
};
struct Solver : Base {
  double *spare = new double[8]();
  double step = 2;
  void run() {
#ifdef FIXED
#pragma omp target map(grid, grid.cells[0 : 8])
#else
#pragma omp target
#endif
    for (int i = 0; i < grid.size; i++) grid.cells[i] = step; // FAULT
  }
};

int main() {
  Solver solver;
  solver.run();
  return solver.grid.cells[7] != 2;
}
