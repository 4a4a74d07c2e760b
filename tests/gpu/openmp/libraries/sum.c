int sum_on_device(const int *values, int count) {
  int sum = 0;
#pragma omp target teams distribute parallel for map(to : values[:count]) reduction(+ : sum)
  for (int i = 0; i < count; i++)
    sum += values[i];
  return sum;
}
