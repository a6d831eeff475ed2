/* A SPANK plugin that ends local task 2 in task_init, before any later plugin sees it. */
#include <unistd.h>

const char plugin_name[] = "dies";
const char plugin_type[] = "spank";
const unsigned plugin_version = SLURM_VERSION;

enum { S_TASK_ID = 11 };
int spank_get_item(void *spank, int item, ...);

int slurm_spank_task_init(void *spank, int argc, char **argv)
{
	int task = -1;

	spank_get_item(spank, S_TASK_ID, &task);
	if (task == 2)
		_exit(1);
	return 0;
}
