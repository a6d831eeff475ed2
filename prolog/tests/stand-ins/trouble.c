/* Preloaded into the prolog, to break it from outside in the way that TROUBLE names. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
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
	if (strstr(path, "proc/cpuinfo") && trouble("hang"))
		sleep(60);
	if (strstr(path, "proc/cpuinfo") && trouble("crash"))
		raise(SIGKILL);
	return syscall(SYS_openat, AT_FDCWD, path, flags, 0);
}

/* Drivers' files are opened by raw calls. */
long syscall(long number, ...)
{
	long words[6];
	va_list list;
	va_start(list, number);
	for (int i = 0; i < 6; i++)
		words[i] = va_arg(list, long);
	va_end(list);
	if (number == SYS_openat && strstr((char *)words[1], "/information") && trouble("silent"))
		sleep(60);
	long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall");
	return real(number, words[0], words[1], words[2], words[3], words[4], words[5]);
}
