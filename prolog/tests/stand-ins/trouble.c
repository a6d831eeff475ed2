/* Preloaded into the prolog, to break it from outside in the way that TROUBLE names. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int trouble(const char *name) { return !strcmp(getenv("TROUBLE"), name); }

/* Rust's standard library panics if the clock fails. */
int clock_gettime(clockid_t clock, struct timespec *now)
{
	if (trouble(strstr(program_invocation_name, "worker") ? "worker-panic" : "panic")) {
		errno = EINVAL;
		return -1;
	}
	return syscall(SYS_clock_gettime, clock, now);
}

/* The prolog creates no file, so there is no mode to pass on. */
int open64(const char *path, int flags, ...)
{
	if (strstr(path, "driver/nvidia") && trouble("hang"))
		sleep(60);
	if (strstr(path, "driver/nvidia") && trouble("crash"))
		raise(SIGKILL);
	return syscall(SYS_openat, AT_FDCWD, path, flags, 0);
}
