/* Makes files hang as a sick driver's do, until this program is killed. It prints "ready" first.
 *
 *   hang mark FILE...   An open waits for a fanotify permission that never comes. SIGKILL ends the wait.
 *                       Prints "opened" for each, and "left after N ms" when the opener has died,
 *                       counting from the first open of all.
 *   hang hold FILE...   An open waits for a FUSE server that never answers. Nothing ends the wait.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/fanotify.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

static struct pollfd waits[256];
static int count;

static void wait_for(int fd) { waits[count++] = (struct pollfd){fd, POLLIN, 0}; }

static long milliseconds(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void mark(char **files)
{
	long since = 0;
	int group = fanotify_init(FAN_CLASS_CONTENT, O_RDONLY);
	for (; *files; files++)
		if (fanotify_mark(group, FAN_MARK_ADD, FAN_OPEN_PERM, AT_FDCWD, *files))
			err(1, "%s", *files);
	wait_for(group);
	puts("ready");
	while (poll(waits, count, -1) > 0) {
		for (int i = 1; i < count; i++)
			if (waits[i].revents) {
				printf("left after %ld ms\n", milliseconds() - since);
				waits[i].fd = -1;
			}
		struct fanotify_event_metadata event;
		if (waits[0].revents && read(group, &event, sizeof event) == sizeof event) {
			since = since ? since : milliseconds();
			wait_for(syscall(SYS_pidfd_open, event.pid, 0));
			puts("opened");
		}
	}
}

static void reply(int fd, struct fuse_in_header *request, void *body, size_t size)
{
	struct fuse_out_header header = {sizeof header + size, 0, request->unique};
	if (writev(fd, (struct iovec[]){{&header, sizeof header}, {body, size}}, 2) < 0)
		warn("reply");
}

static void hold(char **files)
{
	static char buffer[1 << 16];
	struct fuse_in_header *request = (void *)buffer;
	struct fuse_init_out init = {.major = 7, .minor = 27, .max_write = 4096};
	struct fuse_attr_out status = {.attr = {.ino = 1, .mode = S_IFREG | 0444, .nlink = 1}};
	for (; *files; files++) {
		wait_for(open("/dev/fuse", O_RDWR));
		sprintf(buffer, "fd=%d,rootmode=100444,user_id=0,group_id=0,allow_other", waits[count - 1].fd);
		if (mount("hang", *files, "fuse", 0, buffer))
			err(1, "%s", *files);
	}
	puts("ready");
	while (poll(waits, count, -1) > 0)
		for (int i = 0; i < count; i++) {
			if (!waits[i].revents || read(waits[i].fd, buffer, sizeof buffer) <= 0)
				continue;
			if (request->opcode == FUSE_INIT)
				reply(waits[i].fd, request, &init, sizeof init);
			if (request->opcode == FUSE_GETATTR)
				reply(waits[i].fd, request, &status, sizeof status);
		}
}

int main(int argc, char **argv)
{
	setlinebuf(stdout);
	if (argc > 2)
		(strcmp(argv[1], "mark") ? hold : mark)(argv + 2);
	return 1;
}
