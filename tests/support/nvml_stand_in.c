/* Stands in for libnvidia-ml.so.1 under the real Python bindings: four A100s, in NVLink pairs 0-2 and 1-3.
 *
 * STAND_IN_DOMAIN  their PCI domain, in hex
 * STAND_IN_STATE   what is special: mig, worn, repairing, unplugged, lost, unreachable, hung, or hung with the
 *                 library's lock as blocking (each of GPU 1); switched; mismatch; crash
 * A GPU also has each state that is a file in /stand-in/UUID, as on a RepairableHost.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, GPU_IS_LOST = 15, VERSION_MISMATCH = 18 };
#ifndef GPUS
#define GPUS 4
#endif
enum { SPECIAL = 1, NVLINKS = 12, FIRST_MIG = 100 };

typedef struct {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
} pci_info;
typedef struct { unsigned version; uint64_t total, reserved, free, used; } memory_info;
typedef struct { uint8_t cluster[16]; int status; unsigned clique; uint8_t state; } fabric_info;

/* A handle is the GPU's index plus one, or FIRST_MIG plus a MIG device's index. */
typedef intptr_t handle;

static int state_is(const char *name) {
    const char *state = getenv("STAND_IN_STATE");
    return state && !strcmp(state, name);
}
static int is(handle gpu, const char *state) {
    char file[80];
    snprintf(file, sizeof file, "/stand-in/GPU-stand-in-%d/%s", (int)gpu - 1, state);
    return (gpu == SPECIAL + 1 && state_is(state)) || !access(file, F_OK);
}

static void describe(handle gpu, pci_info *pci) {
    pci->domain = strtoul(getenv("STAND_IN_DOMAIN"), NULL, 16);
    pci->bus = 0xA0 + gpu - 1;
    pci->device_id = 0x20B510DE;
    pci->subsystem_id = 0x153310DE;
    snprintf(pci->bus_id, sizeof pci->bus_id, "%08X:%02X:00.0", pci->domain, pci->bus);
}

int nvmlInitWithFlags(unsigned flags) {
    if (state_is("crash")) abort();
    return state_is("mismatch") ? VERSION_MISMATCH : OK;
}
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "550.107.02"); return OK; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 12040; return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = GPUS; return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *gpu) {
    *gpu = index + 1;
    return is(*gpu, "unreachable") ? GPU_IS_LOST : OK;
}
int nvmlDeviceGetPciInfo_v3(handle gpu, pci_info *pci) { describe(gpu, pci); return OK; }

int nvmlDeviceGetUUID(handle gpu, char *text, unsigned size) {
    static _Atomic int is_locked;
    if (is(gpu, "blocking")) is_locked = 1;
    if (state_is("blocking")) usleep(200000);
    while (is(gpu, "hung") || is_locked) pause();
    snprintf(text, size, gpu < FIRST_MIG ? "GPU-stand-in-%d" : "MIG-stand-in-%d", (int)gpu - 1);
    return OK;
}
int nvmlDeviceGetName(handle gpu, char *text, unsigned size) {
    snprintf(text, size, "NVIDIA A100 80GB PCIe%s", gpu < FIRST_MIG ? "" : " MIG 3g.40gb");
    return is(gpu, "lost") ? GPU_IS_LOST : OK;
}
int nvmlDeviceGetMinorNumber(handle gpu, unsigned *minor) { *minor = GPUS - gpu; return OK; }
int nvmlDeviceGetMemoryInfo_v2(handle gpu, memory_info *memory) {
    memory->total = (uint64_t)(gpu < FIRST_MIG ? 81920 : 40192) << 20;
    return OK;
}
int nvmlDeviceGetCudaComputeCapability(handle gpu, int *major, int *minor) { *major = 8; *minor = 0; return OK; }
int nvmlDeviceGetMaxPcieLinkGeneration(handle gpu, unsigned *generation) { *generation = 4; return OK; }
int nvmlDeviceGetCurrPcieLinkWidth(handle gpu, unsigned *width) { *width = 16; return OK; }

int nvmlDeviceGetMigMode(handle gpu, unsigned *current, unsigned *pending) {
    *current = *pending = is(gpu, "mig");
    return OK;
}
int nvmlDeviceGetMaxMigDeviceCount(handle gpu, unsigned *count) { *count = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(handle gpu, unsigned index, handle *device) {
    *device = FIRST_MIG + index;
    return index < 2 ? OK : NOT_FOUND;
}
int nvmlDeviceGetAttributes_v2(handle gpu, unsigned *multiprocessors) { *multiprocessors = 42; return OK; }

int nvmlDeviceGetNvLinkState(handle gpu, unsigned link, unsigned *active) {
    *active = !(is(gpu, "unplugged") && link == 3);
    return link < NVLINKS ? OK : INVALID_ARGUMENT;
}
int nvmlDeviceGetNvLinkRemoteDeviceType(handle gpu, unsigned link, unsigned *type) {
    *type = state_is("switched") || state_is("unplugged") ? 2 : 0;
    return OK;
}
int nvmlDeviceGetNvLinkRemotePciInfo_v2(handle gpu, unsigned link, pci_info *pci) {
    describe(((gpu - 1) ^ 2) + 1, pci);
    return OK;
}
int nvmlDeviceGetTopologyCommonAncestor(handle first, handle second, unsigned *level) {
    *level = (first - 1) / 2 == (second - 1) / 2 ? 10 : 50;
    return OK;
}
int nvmlDeviceGetGpuFabricInfo(handle gpu, fabric_info *fabric) {
    if (!state_is("switched")) return NOT_SUPPORTED;
    memset(fabric->cluster, 0xAB, sizeof fabric->cluster);
    fabric->clique = 7;
    fabric->state = 3;
    return OK;
}

int nvmlDeviceGetUtilizationRates(handle gpu, unsigned *rates) { rates[0] = 73; return OK; }
int nvmlDeviceGetTemperature(handle gpu, unsigned sensor, unsigned *degrees) { *degrees = 61; return OK; }
int nvmlDeviceGetPowerUsage(handle gpu, unsigned *milliwatts) { *milliwatts = 250500; return OK; }
int nvmlDeviceGetTotalEccErrors(handle gpu, unsigned uncorrected, unsigned aggregate, uint64_t *count) {
    *count = !uncorrected || aggregate || is(gpu, "worn") ? 5 : 0;
    return OK;
}
int nvmlDeviceGetRemappedRows(handle gpu, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    *corrected = *uncorrected = 1;
    *failed = is(gpu, "worn");
    return OK;
}
int nvmlDeviceGetRepairStatus(handle gpu, unsigned *status) { status[2] = is(gpu, "repairing"); return OK; }
int nvmlDeviceGetUnrepairableMemoryFlag_v1(handle gpu, unsigned *status) { status[1] = is(gpu, "repairing"); return OK; }
