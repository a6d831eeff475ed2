/* A stand-in for pyxis. In task_init, a task with IMAGE set enters new user and mount namespaces as
 * their root, takes that directory for its own, and gets LOCAL_RANK, as in an image with PyTorch.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <unistd.h>

const char plugin_name[] = "pyxis", plugin_type[] = "spank";
const unsigned plugin_version = SLURM_VERSION, spank_plugin_version = 1;

int spank_getenv(void *spank, const char *name, char *value, int length);
int spank_setenv(void *spank, const char *name, const char *value, int overwrite);

static int put(const char *path, const char *format, int id)
{
	int file = open(path, O_WRONLY), written = dprintf(file, format, id);
	return close(file) || written < 0;
}

int slurm_spank_task_init(void *spank, int argc, char **argv)
{
	char image[256], rank[16];
	int user = getuid(), group = getgid();
	if (spank_getenv(spank, "IMAGE", image, sizeof image) || spank_getenv(spank, "SLURM_LOCALID", rank, sizeof rank))
		return 0;
	if (prctl(PR_SET_DUMPABLE, 1) || unshare(CLONE_NEWUSER | CLONE_NEWNS) || put("/proc/self/setgroups", "deny", 0) ||
	    put("/proc/self/uid_map", "0 %d 1", user) || put("/proc/self/gid_map", "0 %d 1", group) || chdir(image) ||
	    mount("/proc", "proc", NULL, MS_BIND | MS_REC, NULL) || mount("/dev", "dev", NULL, MS_BIND | MS_REC, NULL) ||
	    mount("/run/lab/gpu", "run/lab/gpu", NULL, MS_BIND, NULL) || chroot("."))
		perror("pyxis"), _exit(1);
	return spank_setenv(spank, "LOCAL_RANK", rank, 1);
}
