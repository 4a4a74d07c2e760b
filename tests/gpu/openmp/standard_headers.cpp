// Kernels use the parts of the C++ library that need only its headers.
#include "../../programs/check.h"
#include <algorithm>
#include <array>
#include <cmath>
#include <complex>
#include <numeric>
#include <omp.h>
#include <vector>

template <typename T> static T norm_on_device(const std::vector<T> &values) {
  const T *data = values.data();
  int count = values.size();
  T sum = 0;
#pragma omp target teams distribute parallel for map(to : data[:count]) reduction(+ : sum)
  for (int i = 0; i < count; i++)
    sum += std::pow(std::abs(data[i]), T(2));
  return std::sqrt(sum);
}

int main() {
  CHECK(std::abs(norm_on_device(std::vector<double>(400, -0.5)) - 10) < 1e-12);
  CHECK(std::abs(norm_on_device(std::vector<float>(400, 2)) - 40) < 1e-4);

  std::array<int, 8> numbers;
  std::complex<double> z(3, 4);
  int total = 0, on_host = 1;
#pragma omp target map(from : numbers, total, on_host) map(z)
  {
    std::iota(numbers.begin(), numbers.end(), 1);
    std::reverse(numbers.begin(), numbers.end());
    total = std::accumulate(numbers.begin(), numbers.end(), 0) - std::min(numbers[0], 6);
    z = z * z / std::complex<double>(0, 2);
    on_host = omp_is_initial_device();
  }
  CHECK(!on_host && numbers[0] == 8 && numbers[7] == 1 && total == 30);
  CHECK(std::abs(z - std::complex<double>(12, 3.5)) < 1e-12);
  puts("ok");
}
