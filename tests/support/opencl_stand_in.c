/* Stands in for libOpenCL.so.1, with the kernels and the faults of the stand-in for CUDA. Its four GPUs are on the
 * buses a0 to a3 of STAND_IN_DOMAIN, and each one's states are in /stand-in/ADDRESS. */
#include "cuda_stand_in.c"

static uint64_t values[5];
static unsigned domain(void) { return strtoul(getenv("STAND_IN_DOMAIN"), NULL, 16); }

int clGetPlatformIDs(unsigned room, intptr_t *platforms, unsigned *count) { return *platforms = *count = 1, 0; }
int clGetDeviceIDs(void *platform, uint64_t kinds, unsigned room, intptr_t *buses, unsigned *count) {
    for (*count = 0; *count < 4; ++*count) buses[*count] = 0xA0 + *count;
    return 0;
}
int clGetDeviceInfo(intptr_t bus, unsigned what, size_t size, unsigned *value, void *written) {
    if (what == 0x410F) value[0] = domain(), value[1] = bus;
    if (what == 0x101F) value[0] = MEMORY_BYTES;
    return 0;
}
void *clCreateContext(void *properties, unsigned count, intptr_t *bus) {
    char address[32];
    snprintf(address, sizeof address, "%04x:%02x:00.0", domain(), (unsigned)*bus);
    return setenv("CUDA_VISIBLE_DEVICES", address, 1), values;
}
void *clCreateCommandQueue(void *context) { return context; }
void *clCreateProgramWithSource(void *context, unsigned count, char **source) { return strdup(*source); }
void *clCreateKernel(char *program, const char *name) { return strstr(program, name); }
void *clCreateBuffer(void *context, uint64_t flags, size_t size) { return calloc(1, size); }
int clBuildProgram(void) { return 0; }
int clFinish(void) { return 0; }
int clReleaseKernel(void) { return 0; }
int clEnqueueWriteBuffer(void *queue, void *to, unsigned waits, size_t at, size_t size, void *from) {
    return cuMemcpyHtoD_v2(to, from, size);
}
int clEnqueueReadBuffer(void *queue, void *from, unsigned waits, size_t at, size_t size, void *to) {
    return cuMemcpyDtoH_v2(to, from, size);
}
int clSetKernelArg(void *kernel, unsigned index, size_t size, void *value) { return memcpy(values + index, value, size), 0; }
int clEnqueueNDRangeKernel(void *queue, char *kernel, unsigned dimensions, void *offset, size_t *count) {
    void *parameters[] = {values, values + 1, values + 2, values + 3, values + 4};
    return cuLaunchKernel(kernel, *count, 1, 1, 1, 1, 1, 0, NULL, parameters, NULL);
}
