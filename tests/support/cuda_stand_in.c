/* Stands in for libcuda.so.1: the processor does what the probe's kernels ask of a GPU.
 *
 * STAND_IN_FAULT, or the macro FAULT: idle (the kernel does nothing), flip (one bit is wrong), stuck (one bit of
 * memory is always 1), unsteady (wrong now and then under load), slow, slow-host (its PCIe link), slow-peer (the
 * link from GPU 0 to GPU 2), fabric (error 802), crash. With STAND_IN_FAULTY, only the GPU with that UUID has
 * the fault. A GPU also has each fault that is a file in /stand-in/UUID, as on a RepairableHost.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifndef FAULT
#define FAULT ""
#endif
enum { MEMORY_BYTES = 1 << 20, WORK_US = 2000, SLOW_US = 100000 };

static int has(const char *fault) {
    const char *set = getenv("STAND_IN_FAULT"), *only = getenv("STAND_IN_FAULTY");
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    char file[128];
    snprintf(file, sizeof file, "/stand-in/%s/%s", visible ? visible : "", fault);
    if (!access(file, F_OK)) return 1;
    return !strcmp(set ? set : FAULT, fault) && (!only || (visible && !strcmp(only, visible)));
}

int cuInit(unsigned flags) {
    if (has("crash")) abort();
    return has("fabric") ? 802 : 0;
}
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_SYSTEM_NOT_READY"; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetByPCIBusId(int *device, const char *address) { *device = strchr(address, ':')[2] & 7; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 0; return 0; }
/* A context is its device's number plus one. */
int cuDevicePrimaryCtxRetain(intptr_t *context, int device) { *context = device + 1; return 0; }
int cuCtxSetCurrent(void *context) { return context ? 0 : 201; }
int cuCtxSynchronize(void) { return 0; }
int cuModuleLoadData(const char **module, const char *ptx) { *module = strdup(ptx); return 0; }
int cuModuleGetFunction(const char **kernel, const char *module, const char *name) {
    *kernel = strstr(module, name);
    return *kernel ? 0 : 500;
}
int cuMemGetInfo_v2(size_t *spare, size_t *total) { *spare = *total = MEMORY_BYTES; return 0; }
int cuMemAlloc_v2(void **memory, size_t size) { *memory = calloc(1, size); return 0; }
int cuMemAllocHost_v2(void **memory, size_t size) { return cuMemAlloc_v2(memory, size); }
int cuMemcpyDtoH_v2(void *to, const void *from, size_t size) { memcpy(to, from, size); return 0; }
int cuMemcpyHtoD_v2(void *to, const void *from, size_t size) {
    memcpy(to, from, size);
    return usleep(has("slow-host") ? SLOW_US : WORK_US);
}

int cuDeviceCanAccessPeer(int *can, int device, int peer) { *can = (device ^ peer) == 2; return 0; }
int cuCtxEnablePeerAccess(void *peer, unsigned flags) { return 0; }
int cuMemcpyPeer(void *to, intptr_t to_context, const void *from, intptr_t from_context, size_t size) {
    memcpy(to, from, size);
    return usleep(has("slow-peer") && from_context == 1 ? SLOW_US : WORK_US);
}

static void stir(uint32_t *words, uint32_t count) {
    for (uint32_t index = 0; index < count; index++) {
        uint32_t mixed = words[index] * 1664525u + index;
        words[index] = mixed ^ mixed >> 15;
    }
    words[12345] ^= has("flip");
}

static void pattern(uint32_t *words, uint32_t count, uint32_t *errors, uint32_t salt, uint32_t flip, int checks) {
    for (uint32_t index = 0; index < count; index++) {
        uint32_t wanted = (index * 1664525u + salt) ^ flip;
        if (checks) *errors += words[index] != wanted;
        else words[index] = wanted;
    }
    words[count - 1] |= has("stuck");
}

int cuLaunchKernel(const char *kernel, unsigned blocks, unsigned by, unsigned bz, unsigned threads, unsigned ty,
                   unsigned tz, unsigned shared, void *stream, void **parameters, void **extra) {
    static unsigned spins;
    uint32_t *words = *(uint32_t **)parameters[0], count = blocks * threads, **numbers = (uint32_t **)parameters;
    if (has("idle")) return 0;
    if (!strncmp(kernel, "stir", 4)) stir(words, count);
    else if (!strncmp(kernel, "pattern", 7))
        pattern(words, count, *(uint32_t **)parameters[1], *numbers[2], *numbers[3], *numbers[4]);
    else memset(words, has("unsteady") && ++spins == 2, 4 * count);
    return usleep(has("slow") && !strncmp(kernel, "spin", 4) ? SLOW_US : WORK_US);
}
