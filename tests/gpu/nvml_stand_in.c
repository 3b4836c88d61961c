/* Stands in for libnvidia-ml.so.1, so that the real nvidia-ml-py can be used where there is no GPU.
   STAND_IN_GPUS is "name:capability" for each GPU, with commas between. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *setting(const char *name, const char *otherwise) {
    return getenv(name) ? getenv(name) : otherwise;
}

static const char *gpu(long index) {
    const char *at = setting("STAND_IN_GPUS", "");
    while (at && index--) at = strchr(at, ',') ? strchr(at, ',') + 1 : NULL;
    return at && *at ? at : NULL;
}

int nvmlInitWithFlags(unsigned flags) {
    while (getenv("STAND_IN_HANGS")) pause();
    return atoi(setting("STAND_IN_ERROR", "0"));
}
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "%s", setting("STAND_IN_DRIVER", "580.65.06"));
    return 0;
}
int nvmlSystemGetCudaDriverVersion_v2(int *version) {
    *version = atoi(setting("STAND_IN_CUDA", "13000"));
    return 0;
}
int nvmlDeviceGetCount_v2(unsigned *count) {
    for (*count = 0; gpu(*count); ++*count) {}
    return 0;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
    *handle = index + 1;
    return 0;
}
int nvmlDeviceGetName(long handle, char *text, unsigned size) {
    snprintf(text, size, "%.*s", (int)strcspn(gpu(handle - 1), ":"), gpu(handle - 1));
    return 0;
}
int nvmlDeviceGetUUID(long handle, char *text, unsigned size) {
    snprintf(text, size, "GPU-%08ld", handle - 1);
    return 0;
}
int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
    int capability = atoi(strchr(gpu(handle - 1), ':') + 1);
    *major = capability / 10, *minor = capability % 10;
    return 0;
}
int nvmlDeviceGetMemoryInfo(long handle, unsigned long long total_free_used[3]) {
    total_free_used[0] = total_free_used[1] = 16ULL << 30, total_free_used[2] = 0;
    return 0;
}
int nvmlDeviceGetUtilizationRates(long handle, unsigned gpu_memory[2]) {
    gpu_memory[0] = 37, gpu_memory[1] = 5;
    return 0;
}

struct process { unsigned pid; unsigned long long used; unsigned instances[2]; };

/* The process whose number is in the file STAND_IN_TENANT holds 567 MB on every GPU. */
int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, struct process *processes) {
    FILE *file = fopen(setting("STAND_IN_TENANT", ""), "r");
    unsigned pid, room = *count;
    *count = file && fscanf(file, "%u", &pid) == 1;
    if (file) fclose(file);
    if (*count > room) return 7;
    if (*count) processes[0] = (struct process){pid, 567000000};
    return 0;
}
