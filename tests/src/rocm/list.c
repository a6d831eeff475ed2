/* Prints the PCI address of each of HIP's devices and then of ROCr's GPUs, in their own order, and
 * what was planned. KFD puts a partition's number in the place of the PCI function. */
#include <hsa/hsa_ext_amd.h>
#include <stdio.h>
#include <stdlib.h>

/* conda-forge's runtime comes without HIP's headers. */
enum { hipErrorNoDevice = 100 };
int hipGetDeviceCount(int *count);
int hipDeviceGetPCIBusId(char *address, int size, int device);

static hsa_status_t print_gpu(hsa_agent_t agent, void *unused) {
    hsa_device_type_t type;
    uint32_t domain, place;
    if (hsa_agent_get_info(agent, HSA_AGENT_INFO_DEVICE, &type) ||
        hsa_agent_get_info(agent, (hsa_agent_info_t)HSA_AMD_AGENT_INFO_DOMAIN, &domain) ||
        hsa_agent_get_info(agent, (hsa_agent_info_t)HSA_AMD_AGENT_INFO_BDFID, &place))
        return HSA_STATUS_ERROR;
    if (type == HSA_DEVICE_TYPE_GPU)
        printf("rocr %04x:%02x:%02x.%x\n", domain, place >> 8, place >> 3 & 31, place & 7);
    return HSA_STATUS_SUCCESS;
}

int main(void) {
    char address[32];
    int count = 0, status = hipGetDeviceCount(&count);
    if (status != 0 && status != hipErrorNoDevice)
        return 1;
    for (int device = 0; device < count; device++) {
        if (hipDeviceGetPCIBusId(address, sizeof address, device) != 0)
            return 2;
        printf("hip %s\n", address);
    }
    /* ROCr refuses to start under some masks, and a program then has no GPU. */
    if (hsa_init() == HSA_STATUS_SUCCESS && hsa_iterate_agents(print_gpu, NULL) != HSA_STATUS_SUCCESS)
        return 3;
    if (getenv("GPU_AFFINITY_DEVICES"))
        printf("own %s\n", getenv("GPU_AFFINITY_DEVICES"));
    if (getenv("GPU_AFFINITY_GPUS"))
        printf("planned %s\n", getenv("GPU_AFFINITY_GPUS"));
    /* The runtimes' destructors would wait for a driver. */
    fflush(stdout);
    _Exit(0);
}
