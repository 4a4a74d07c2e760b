// `triad` and `matrix_product` of kernels.c in OpenCL, for a comparison with Oclgrind. It takes the name
// of one, and prints that and the nanoseconds of one launch. A wrong result ends it with status 1.
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { N = 1 << 22, ORDER = 256 };

static const char *source =
    "kernel void triad(global double *a, global const double *b, global const double *c) {"
    "  int i = get_global_id(0);"
    "  a[i] = b[i] + 0.5 * c[i];"
    "}"
    "kernel void matrix_product(global double *a, global const double *b, global const double *c) {"
    "  int i = get_global_id(0) / 256, j = get_global_id(0) % 256;"
    "  double sum = 0;"
    "  for (int k = 0; k < 256; k++) sum += c[i * 256 + k] * b[k * 256 + j];"
    "  a[i * 256 + j] = sum;"
    "}";

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(int argc, char **argv) {
  if (argc != 2) return 2;
  cl_platform_id platform;
  cl_device_id device;
  if (clGetPlatformIDs(1, &platform, NULL) || clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL)) return 2;
  cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
  cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
  cl_program program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
  if (clBuildProgram(program, 1, &device, "", NULL, NULL)) return 2;
  cl_kernel kernel = clCreateKernel(program, argv[1], NULL);

  int is_triad = !strcmp(argv[1], "triad");
  size_t items = is_triad ? N : ORDER * ORDER, group = 128, bytes = items * sizeof(double);
  double *data = malloc(bytes);
  cl_mem arrays[3];
  for (int array = 0; array < 3; array++) {
    for (size_t i = 0; i < items; i++) data[i] = array == 2 ? i % 1000 : array;
    arrays[array] = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, bytes, data, NULL);
    clSetKernelArg(kernel, array, sizeof(cl_mem), &arrays[array]);
  }

  double start = now();
  if (clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &items, &group, 0, NULL, NULL) || clFinish(queue)) return 2;
  printf("%s %.0f\n", argv[1], now() - start);
  clEnqueueReadBuffer(queue, arrays[0], CL_TRUE, 0, bytes, data, 0, NULL, NULL);
  return is_triad ? data[1010] != 6 : data[5] != ORDER * (ORDER - 1) / 2;
}
