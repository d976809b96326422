/* Stands in for the programs that a repair runs, by the name under which it is called. It is linked statically,
 * to run in a root folder that has nothing else.
 *
 * A GPU's states are files in /stand-in/UUID, which the stand-ins for NVML, CUDA and OpenCL read too. Each call
 * is added to /stand-in/calls. A reset waits while /stand-in/slow exists, and fails while /stand-in/refuses does.
 */
#include <glob.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static char **words;

static char **find(const char *start) {
    for (char **word = words + 1; *word; word++)
        if (!strncmp(*word, start, strlen(start))) return word;
    return NULL;
}
static int has(const char *state) { return !access(state, F_OK); }
static void set(const char *state, int is_on) { is_on ? fclose(fopen(state, "w")) : unlink(state); }
static int fail(const char *message) { return puts(message), 255; }

static void enter(const char *option) {
    char **gpu = words;
    while (*gpu && strcmp(*gpu, option)) gpu++;
    if (!*gpu) exit(fail("Without a GPU's name, this would be done to all."));
    mkdir(gpu[1], 0755);
    if (chdir(gpu[1])) exit(fail("No devices were found"));
}

static int reset(void) {
    while (has("../slow")) usleep(10000);
    if (has("persistence") || has("../refuses")) return fail("The GPU is currently in use by another process.");
    if (has("cured-by-reset")) set("flip", 0), set("stuck", 0), set("cured-by-reset", 0);
    set("mig", 0), set("mig-mode", 0), set("one-instance", 0);
    return 0;
}

static int nvidia_smi(void) {
    enter("-i");
    if (has("lost")) return fail("Unable to determine the device handle: Unknown Error");
    if (find("--gpu-reset")) return reset();
    if (find("--query-gpu=persistence_mode")) puts(has("persistence") ? "Enabled" : "Disabled");
    else if (find("--query-gpu=mig.mode.current")) puts(has("mig-mode") ? "Enabled" : "Disabled");
    else if (find("-pm")) set("persistence", find("-pm")[1][0] == '1');
    else if (find("-mig")) set("mig-mode", 1);
    else if (find("-dgi")) set("mig", 0), set("one-instance", 0);
    /* The stand-in for NVML knows one layout, of two instances. */
    else if (find("-cgi") && has("mig-mode") && find("3g.40gb:")) set(has("one-instance") ? "mig" : "one-instance", 1);
    else if (find("-q")) puts("    Serial Number : 1234567890");
    else return fail("Not Found");
    return 0;
}

static int nvidia_ctk(void) {
    char **output = find("--output=");
    glob_t gpus = {0};
    if (!find("generate")) return 0;
    if (output && !freopen(strchr(*output, '=') + 1, "w", stdout)) return 1;
    glob("GPU-*", 0, NULL, &gpus);
    printf("{\"cdiVersion\": \"0.5.0\", \"containerEdits\": {}, \"devices\": [");
    for (size_t at = 0; at < gpus.gl_pathc; at++)
        printf("%s{\"name\": \"%s\", \"containerEdits\": {\"env\": [\"STAND_IN_GPU=%s\"]}}", at ? ", " : "",
               gpus.gl_pathv[at], gpus.gl_pathv[at]);
    return puts("]}"), 0;
}

int main(int count, char **arguments) {
    const char *name = basename((words = arguments)[0]);
    if (chdir("/stand-in")) return fail("This is no test host.");
    FILE *calls = fopen("calls", "a");
    for (int at = 0; at < count; at++) fprintf(calls, "%s%c", at ? words[at] : name, at + 1 < count ? ' ' : '\n');
    fclose(calls);
    if (!strcmp(name, "nvidia-smi")) return nvidia_smi();
    if (!strcmp(name, "nvidia-ctk")) return nvidia_ctk();
    if (!strcmp(name, "amd-smi")) return enter("--gpu"), find("--gpureset") ? reset() : 0;
    if (!strcmp(name, "systemctl")) {
        if (has("refuses")) return fail("Operation inhibited.");
        if (find("reboot")) set("reboot-wanted", 1);
        return 0;
    }
    char file[256];
    snprintf(file, sizeof file, "%s.gz", find("--output-file")[1]);
    return set(file, 1), 0;
}
