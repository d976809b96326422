/* The usual stand-in for NVML, with the GPUs that a test host's stand-in for modprobe has listed. */
#define nvmlSystemGetDriverVersion fixed_version
#define nvmlDeviceGetCount_v2 fixed_count
#define nvmlDeviceGetUUID fixed_uuid
#define nvmlDeviceGetMinorNumber fixed_minor
#define nvmlDeviceGetNvLinkState fixed_links
#include "../../support/nvml_stand_in.c"
#undef nvmlSystemGetDriverVersion
#undef nvmlDeviceGetCount_v2
#undef nvmlDeviceGetUUID
#undef nvmlDeviceGetMinorNumber
#undef nvmlDeviceGetNvLinkState

static char uuids[8][64];
static unsigned listed;

__attribute__((constructor)) static void read_list(void) {
    FILE *list = fopen("/run/nvidia-gpus", "r");
    while (list && listed < 8 && fscanf(list, "%*u %*s %63s", uuids[listed]) == 1) listed++;
    if (list) fclose(list);
    setenv("STAND_IN_DOMAIN", "0", 1);
}

int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, VERSION); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = listed; return OK; }
int nvmlDeviceGetUUID(handle gpu, char *text, unsigned size) { snprintf(text, size, "%s", uuids[gpu - 1]); return OK; }
int nvmlDeviceGetMinorNumber(handle gpu, unsigned *minor) { *minor = gpu - 1; return OK; }
int nvmlDeviceGetNvLinkState(handle gpu, unsigned link, unsigned *active) { return NOT_SUPPORTED; }
