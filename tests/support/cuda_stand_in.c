/* Stands in for libcuda.so.1: the processor does what the probe's kernel asks of a GPU.
 *
 * STAND_IN_FAULT, or the macro FAULT: idle (the kernel does nothing), flip (one bit is wrong),
 * fabric (error 802), crash. With STAND_IN_FAULTY, only the GPU with that UUID has the fault.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifndef FAULT
#define FAULT ""
#endif

static int has(const char *fault) {
    const char *set = getenv("STAND_IN_FAULT"), *only = getenv("STAND_IN_FAULTY");
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return !strcmp(set ? set : FAULT, fault) && (!only || (visible && !strcmp(only, visible)));
}

int cuInit(unsigned flags) {
    if (has("crash")) abort();
    return has("fabric") ? 802 : 0;
}
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_SYSTEM_NOT_READY"; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetByPCIBusId(int *device, const char *address) { *device = 0; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = context; return 0; }
int cuCtxSetCurrent(void *context) { return context ? 0 : 201; }
int cuCtxSynchronize(void) { return 0; }
int cuModuleLoadData(const char **module, const char *ptx) { *module = strdup(ptx); return 0; }
int cuModuleGetFunction(const char **kernel, const char *module, const char *name) {
    *kernel = strstr(module, name);
    return *kernel ? 0 : 500;
}
int cuMemAlloc_v2(void **memory, size_t size) { *memory = calloc(1, size); return 0; }
int cuMemcpyHtoD_v2(void *to, const void *from, size_t size) { memcpy(to, from, size); return 0; }
int cuMemcpyDtoH_v2(void *to, const void *from, size_t size) { memcpy(to, from, size); return 0; }

int cuLaunchKernel(const char *kernel, unsigned blocks, unsigned by, unsigned bz, unsigned threads, unsigned ty,
                   unsigned tz, unsigned shared, void *stream, uint32_t ***parameters, void **extra) {
    uint32_t *words = *parameters[0];
    for (uint32_t index = 0; index < blocks * threads && !has("idle"); index++) {
        uint32_t mixed = words[index] * 1664525u + index;
        words[index] = mixed ^ mixed >> 15;
    }
    words[12345] ^= has("flip");
    return 0;
}
