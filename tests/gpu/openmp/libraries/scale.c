#pragma omp declare target
int factor = 1;

int scale(int value) { return factor * value; }
#pragma omp end declare target
