/* The stand-in for NVML, with an energy counter that rises by 300 J a call, and two processes on each GPU and
 * MIG device. Process 11 has 2 GiB and is 40% and then 60% busy. Process 12 has 1 GiB and is idle. */
#include "nvml_stand_in.c"

enum { TOO_SMALL = 7 };
typedef struct { unsigned pid; uint64_t memory; unsigned gpu_instance, compute_instance; } process_info;
typedef struct { unsigned pid; uint64_t time; unsigned compute, memory, encoder, decoder; } process_sample;

int nvmlDeviceGetComputeRunningProcesses_v3(handle gpu, unsigned *count, process_info *processes) {
    unsigned room = *count;
    *count = 2;
    if (room < *count) return TOO_SMALL;
    processes[0] = (process_info){11, 2ULL << 30};
    processes[1] = (process_info){12, 1ULL << 30};
    return OK;
}
int nvmlDeviceGetProcessUtilization(handle gpu, process_sample *samples, unsigned *count, uint64_t since) {
    *count = 2;
    /* The last GPU has had no work since. */
    if (gpu == GPUS) return NOT_FOUND;
    if (!samples) return TOO_SMALL;
    samples[0] = (process_sample){11, since + 1, 40};
    samples[1] = (process_sample){11, since + 2, 60};
    return OK;
}
int nvmlDeviceGetTotalEnergyConsumption(handle gpu, uint64_t *millijoules) {
    static uint64_t counters[GPUS + 1];
    while (is(gpu, "stalling")) pause();
    *millijoules = counters[gpu] += 300000;
    return OK;
}
int nvmlDeviceGetClockInfo(handle gpu, unsigned clock, unsigned *megahertz) { *megahertz = 1000 + clock; return OK; }
int nvmlDeviceGetGpuInstanceId(handle device, unsigned *id) { *id = device - FIRST_MIG + 1; return OK; }
int nvmlDeviceGetComputeInstanceId(handle device, unsigned *id) { *id = 0; return OK; }
