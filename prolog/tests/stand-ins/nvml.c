/* A stand-in libnvidia-ml.so.1, steered by the environment.
 *
 * NVML_GPUS  "ADDRESS FAR FAR,ADDRESS FAR": each GPU, then the far end of each of its links.
 *            A far end of "down" is an inactive link, and "unseen" one whose end NVML cannot name.
 * NVML_MODE  "fail", "deny", "hang" or "crash", at initialisation.
 * NVML_MARK  A file to which each initialisation adds its process id.
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NO_DRIVER = 9 };
enum { MOST = 18 };

struct pci_info {
	char legacy_id[16];
	unsigned domain, bus, device, device_id, subsystem_id;
	char id[32];
};

static struct gpu {
	char *address, *far[MOST];
	unsigned links;
} gpus[MOST];
static unsigned count;

static int mode(const char *name)
{
	const char *value = getenv("NVML_MODE");
	return value && !strcmp(value, name);
}

int nvmlInit_v2(void)
{
	FILE *mark = fopen(getenv("NVML_MARK"), "a");
	fprintf(mark, "%d\n", getpid());
	fclose(mark);
	if (mode("fail"))
		return NO_DRIVER;
	if (mode("deny"))
		return NO_PERMISSION;
	if (mode("hang"))
		sleep(60);
	if (mode("crash"))
		raise(SIGKILL);
	char *list = strdup(getenv("NVML_GPUS"));
	for (char *words; (words = strsep(&list, ",")); count++) {
		struct gpu *gpu = &gpus[count];
		gpu->address = strsep(&words, " ");
		while (words)
			gpu->far[gpu->links++] = strsep(&words, " ");
	}
	return OK;
}

int nvmlShutdown(void) { return OK; }

int nvmlDeviceGetCount_v2(unsigned *out)
{
	*out = count;
	return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **out)
{
	*out = &gpus[index];
	return index < count ? OK : INVALID_ARGUMENT;
}

/* NVML spells an address in upper case, with a domain of eight digits. */
static int describe(const char *address, struct pci_info *out)
{
	if (sscanf(address, "%x:%x:%x", &out->domain, &out->bus, &out->device) != 3)
		return NOT_SUPPORTED;
	snprintf(out->id, sizeof out->id, "%08X:%02X:%02X.0", out->domain, out->bus, out->device);
	return OK;
}

int nvmlDeviceGetPciInfo_v3(struct gpu *gpu, struct pci_info *out)
{
	return describe(gpu->address, out);
}

int nvmlDeviceGetNvLinkState(struct gpu *gpu, unsigned link, unsigned *active)
{
	if (link >= gpu->links)
		return gpu->links ? INVALID_ARGUMENT : NOT_SUPPORTED;
	*active = strcmp(gpu->far[link], "down") != 0;
	return OK;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(struct gpu *gpu, unsigned link, struct pci_info *out)
{
	return describe(gpu->far[link], out);
}
