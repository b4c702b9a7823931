/* A stand-in for NVIDIA's management library. It has two GPUs on no real bus; the
 * variables NEAR_0 and NEAR_1 name the CPU that each is nearest. GPU 1 has one MIG instance.
 * GPU_COUNT lowers their number, and the first FORBIDDEN of them may not be opened. */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, WORD_BITS = 8 * sizeof(unsigned long) };
enum { GPU_0 = 1, GPU_1, INSTANCE };

typedef uintptr_t handle;

struct pci_info {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
};

static unsigned setting(const char *name, unsigned otherwise) {
    const char *text = getenv(name);
    return text ? (unsigned)atoi(text) : otherwise;
}

int nvmlInit_v2(void) { return SUCCESS; }

int nvmlShutdown(void) { return SUCCESS; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "570.86.15");
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = setting("GPU_COUNT", 2);
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *gpu) {
    *gpu = GPU_0 + index;
    return index < setting("FORBIDDEN", 0) ? NO_PERMISSION : SUCCESS;
}

int nvmlDeviceGetName(handle gpu, char *text, unsigned size) {
    snprintf(text, size, "Model %d", (int)(gpu - GPU_0));
    return SUCCESS;
}

int nvmlDeviceGetUUID(handle gpu, char *text, unsigned size) {
    snprintf(text, size, "%s", gpu == GPU_0 ? "GPU-aa00" : gpu == GPU_1 ? "GPU-bb11" : "MIG-cc22");
    return SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(handle gpu, struct pci_info *info) {
    *info = (struct pci_info){.domain = 0xfff0, .bus = 0xa0 + (unsigned)(gpu - GPU_0)};
    return SUCCESS;
}

int nvmlDeviceGetCpuAffinity(handle gpu, unsigned size, unsigned long *words) {
    const char *near = getenv(gpu == GPU_0 ? "NEAR_0" : "NEAR_1");
    unsigned long cpu = near ? strtoul(near, NULL, 10) : 0;
    if (!near || cpu / WORD_BITS >= size) return NOT_SUPPORTED;
    words[cpu / WORD_BITS] = 1UL << cpu % WORD_BITS;
    return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(handle gpu, unsigned *count) {
    *count = gpu == GPU_1;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(handle gpu, unsigned index, handle *instance) {
    *instance = INSTANCE;
    return gpu == GPU_1 && index == 0 ? SUCCESS : NOT_SUPPORTED;
}
