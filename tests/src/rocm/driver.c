/* Preloaded in place of the amdgpu kernel driver, so that ROCr and HIP get as far as listing their
 * devices. Which GPUs there are, their order and their masks all stay the runtimes' own work. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <drm/amdgpu.h>
#include <glob.h>
#include <linux/kfd_ioctl.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#define GIB (1ULL << 30)

/* Each GPU's address ranges, which are those of the kernel's kfd_flat_memory.c for gfx9. */
static void apertures(struct kfd_ioctl_get_process_apertures_new_args *call) {
    struct kfd_process_device_apertures *out = (void *)call->kfd_process_device_apertures_ptr;
    uint32_t room = call->num_of_nodes;
    glob_t ids;
    call->num_of_nodes = 0;
    if (glob("/sys/class/kfd/kfd/topology/nodes/*/gpu_id", 0, NULL, &ids) != 0)
        return;
    for (char **path = ids.gl_pathv; *path && call->num_of_nodes < room; path++) {
        FILE *file = fopen(*path, "r");
        uint32_t id;
        if (fscanf(file, "%u", &id) == 1 && id != 0)
            out[call->num_of_nodes++] = (struct kfd_process_device_apertures){
                .gpu_id = id,
                .lds_base = 1ULL << 48,
                .lds_limit = (1ULL << 48) + 4 * GIB - 1,
                .scratch_base = 2ULL << 48,
                .scratch_limit = (2ULL << 48) + 4 * GIB - 1,
                .gpuvm_base = 16 << 20,
                .gpuvm_limit = (1ULL << 47) - 1,
            };
        fclose(file);
    }
    globfree(&ids);
}

/* Every request to KFD succeeds. Those named here must also fill in an answer. */
int ioctl(int fd, unsigned long request, void *argument) {
    static atomic_uint serial = 1;
    union {
        struct kfd_ioctl_get_version_args version;
        struct kfd_ioctl_get_clock_counters_args clock;
        struct kfd_ioctl_get_process_apertures_new_args apertures;
        struct kfd_ioctl_alloc_memory_of_gpu_args memory;
        struct kfd_ioctl_create_event_args event;
        struct kfd_ioctl_wait_events_args wait;
    } *call = argument;
    if (_IOC_TYPE(request) != AMDKFD_IOCTL_BASE)
        return syscall(SYS_ioctl, fd, request, argument);
#define IS(name) (_IOC_NR(request) == _IOC_NR(AMDKFD_IOC_##name))
    if (IS(GET_VERSION))
        call->version = (struct kfd_ioctl_get_version_args){1, 11};
    if (IS(GET_CLOCK_COUNTERS))
        call->clock.system_clock_freq = 1000 * 1000 * 1000;
    if (IS(GET_PROCESS_APERTURES_NEW))
        apertures(&call->apertures);
    if (IS(ALLOC_MEMORY_OF_GPU))
        call->memory.handle = serial++, call->memory.mmap_offset = 0;
    if (IS(CREATE_EVENT))
        call->event.event_id = call->event.event_slot_index = serial++ % KFD_SIGNAL_EVENT_LIMIT;
    if (IS(WAIT_EVENTS))
        usleep(50 * 1000), call->wait.wait_result = KFD_IOC_WAIT_RESULT_TIMEOUT;
    return 0;
}

/* libdrm_amdgpu would ask the render node. A device's handle here is its descriptor. */
int amdgpu_device_initialize(int fd, uint32_t *major, uint32_t *minor, amdgpu_device_handle *device) {
    *major = 3, *minor = 0, *device = (amdgpu_device_handle)(intptr_t)dup(fd);
    return 0;
}
int amdgpu_device_get_fd(amdgpu_device_handle device) { return (intptr_t)device; }
int amdgpu_device_deinitialize(amdgpu_device_handle device) { return close((intptr_t)device); }
const char *amdgpu_get_marketing_name(amdgpu_device_handle device) { return "simulated"; }
int amdgpu_query_gpu_info(amdgpu_device_handle device, struct amdgpu_gpu_info *info) {
    *info = (struct amdgpu_gpu_info){.gpu_counter_freq = 25000};
    return 0;
}

/* HIP asks for each GPU's image limits, which ROCr computes from the chip's own registers. */
int hsa_agent_get_info(uint64_t agent, int attribute, uint32_t *value) {
    enum { FIRST_IMAGE_LIMIT = 0x3000, LAST_IMAGE_LIMIT = 0x300b };
    if (attribute >= FIRST_IMAGE_LIMIT && attribute <= LAST_IMAGE_LIMIT)
        return *value = 1, 0;
    void *rocr = dlopen("libhsa-runtime64.so.1", RTLD_LAZY);
    return ((typeof(&hsa_agent_get_info))dlsym(rocr, __func__))(agent, attribute, value);
}
