/* Stands in for libcuda and libamdhip64. It moves no bytes. At each copy it asks the kernel where the
 * host's pages are and where the caller runs, and advances a clock of its own at the rate for that:
 *
 *   pages on the GPU's NUMA node     24 GB/s to the GPU, 20 from it
 *   pages on another NUMA node N     12 + N to the GPU, 10 + N from it
 *   the caller on another than that  half of those
 *
 * STAND_IN_GPUS lists the devices as ADDRESS=NUMA, with spaces between them.
 * STAND_IN_TROUBLE is "no-device", or what the last device does when selected: "busy", "hang" or "crash".
 */
#define _DEFAULT_SOURCE
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { OK, INVALID, BUSY = 46, NO_DEVICE = 100, MOST = 64, PAGE = 4096 };

static struct { char address[32]; int numa; } gpus[MOST];
static struct { char *start; size_t bytes; } pinned[MOST];
static int count, current = -1;
static size_t device_bytes;
static double now_ms;

static int trouble(const char *name)
{
	const char *wanted = getenv("STAND_IN_TROUBLE");
	return wanted && !strcmp(wanted, name);
}

static int start(void)
{
	const char *list = getenv("STAND_IN_GPUS");
	int used;
	for (count = 0; list && sscanf(list, " %31[^=]=%d%n", gpus[count].address, &gpus[count].numa, &used) == 2; count++)
		list += used;
	printf("a runtime may print, and leave its line open");
	fflush(stdout);
	return trouble("no-device") ? NO_DEVICE : OK;
}

static int choose(int device)
{
	if (device == count - 1 && trouble("busy"))
		return BUSY;
	if (device == count - 1 && trouble("crash"))
		raise(SIGKILL);
	while (device == count - 1 && trouble("hang"))
		pause();
	current = device;
	return OK;
}

static int find_pinned(const char *host)
{
	for (int i = 0; i < MOST; i++)
		if (pinned[i].start == host)
			return i;
	return -1;
}

static int pin(char *host, size_t bytes)
{
	int slot = find_pinned(NULL);
	if (slot < 0 || find_pinned(host) >= 0)
		return INVALID;
	pinned[slot].start = host;
	pinned[slot].bytes = bytes;
	return OK;
}

static int unpin(char *host)
{
	int slot = find_pinned(host);
	if (slot < 0)
		return INVALID;
	pinned[slot].start = NULL;
	return OK;
}

static int copy(char *host, void *device, size_t bytes, double near_rate)
{
	int slot = find_pinned(host), nodes[3];
	void *pages[3] = { host, host + bytes / 2, host + bytes - PAGE };
	unsigned cpu, caller;
	if (slot < 0 || bytes > pinned[slot].bytes || device != &gpus[current] || bytes > device_bytes)
		return INVALID;
	if (syscall(SYS_move_pages, 0, 3, pages, NULL, nodes, 0) || syscall(SYS_getcpu, &cpu, &caller, NULL))
		return INVALID;
	if (nodes[0] < 0 || nodes[0] != nodes[1] || nodes[0] != nodes[2])
		return INVALID;
	double rate = nodes[0] == gpus[current].numa ? near_rate : near_rate / 2 + nodes[0];
	now_ms += bytes / ((int)caller == nodes[0] ? rate : rate / 2) / 1e6;
	return OK;
}

static int allocate(void **device, size_t bytes)
{
	*device = &gpus[current];
	device_bytes = bytes;
	return current < 0 ? INVALID : OK;
}

const char *hipGetErrorString(int code)
{
	return code == BUSY ? "the device is busy" : code == NO_DEVICE ? "no device is detected" : "invalid argument";
}
int hipGetDeviceCount(int *n) { int code = start(); *n = count; return code; }
int hipDeviceGetPCIBusId(char *text, int size, int device) { snprintf(text, size, "%s", gpus[device].address); return OK; }
int hipSetDevice(int device) { return choose(device); }
int hipMalloc(void **device, size_t bytes) { return allocate(device, bytes); }
int hipFree(void *device) { current = -1; return OK; }
int hipHostRegister(void *host, size_t bytes, unsigned flags) { return pin(host, bytes); }
int hipHostUnregister(void *host) { return unpin(host); }
int hipMemcpyHtoDAsync(void *device, void *host, size_t bytes, void *stream) { return copy(host, device, bytes, 24); }
int hipMemcpyDtoHAsync(void *host, void *device, size_t bytes, void *stream) { return copy(host, device, bytes, 20); }
int hipEventCreate(double **event) { *event = malloc(sizeof **event); return OK; }
int hipEventDestroy(double *event) { free(event); return OK; }
int hipEventRecord(double *event, void *stream) { *event = now_ms; return OK; }
int hipEventSynchronize(double *event) { return OK; }
int hipEventElapsedTime(float *ms, double *from, double *to) { *ms = *to - *from; return OK; }

int cuGetErrorString(int code, const char **text) { *text = hipGetErrorString(code); return OK; }
int cuInit(unsigned flags) { return start(); }
int cuDeviceGetCount(int *n) { *n = count; return OK; }
int cuDeviceGet(int *device, int number) { *device = number; return OK; }
int cuDeviceGetPCIBusId(char *text, int size, int device) { return hipDeviceGetPCIBusId(text, size, device); }
int cuDevicePrimaryCtxRetain(long *context, int device) { *context = device + 1; return OK; }
int cuDevicePrimaryCtxRelease_v2(int device) { current = -1; return OK; }
int cuCtxSetCurrent(long context) { return choose(context - 1); }
int cuMemAlloc_v2(void **device, size_t bytes) { return allocate(device, bytes); }
int cuMemHostRegister_v2(void *host, size_t bytes, unsigned flags) { return pin(host, bytes); }
int cuMemHostUnregister(void *host) { return unpin(host); }
int cuMemcpyHtoDAsync_v2(void *device, void *host, size_t bytes, void *stream) { return copy(host, device, bytes, 24); }
int cuMemcpyDtoHAsync_v2(void *host, void *device, size_t bytes, void *stream) { return copy(host, device, bytes, 20); }
int cuEventCreate(double **event, unsigned flags) { return hipEventCreate(event); }
int cuEventRecord(double *event, void *stream) { return hipEventRecord(event, stream); }
int cuEventSynchronize(double *event) { return OK; }
int cuEventElapsedTime(float *ms, double *from, double *to) { return hipEventElapsedTime(ms, from, to); }
