/* Prints each GPU's PCI address and NUMA node, as AMD's library reads them. */
#include <rocm_smi/rocm_smi.h>
#include <stdio.h>

int main(void) {
    uint32_t count, numa;
    uint64_t id;
    if (rsmi_init(0) || rsmi_num_monitor_devices(&count))
        return 1;
    for (uint32_t gpu = 0; gpu < count; gpu++) {
        if (rsmi_dev_pci_id_get(gpu, &id) || rsmi_topo_numa_affinity_get(gpu, &numa))
            return 2;
        unsigned low = id & 0xffff;
        printf("%04x:%02x:%02x.%x %u\n", (unsigned)(id >> 32), low >> 8, low >> 3 & 31, low & 7, numa);
    }
    return rsmi_shut_down();
}
