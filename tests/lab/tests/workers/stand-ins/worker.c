/* A stand-in for a GPU program, its runtime and its launchers. It is linked statically.
 * Built with OpenMP, its second thread is one of its team.
 *
 *   worker [OPTION...]          uses device `local rank % count`, and reports from its own /proc
 *   worker launch COUNT CMD...  starts four of CMD with LOCAL_RANK, and the count in the variable COUNT
 *   worker spawn                forks four workers that have no variable, as mp.spawn and Ray do
 *   worker rounds N             returns when this user's watchers have each gone round N times
 *   worker storm N              starts N processes that end at once
 *   worker busy S               is busy for S seconds, and prints how many CPUs it then has
 *   worker exec CMD...          takes the device of its rank, and then becomes CMD
 *
 * Options:
 *   device=N   uses this device; twice, uses both
 *   share=N    N ranks in a row use one device
 *   linger=S   holds its device for S seconds before it waits for the watcher
 *   bind=CPU   binds itself
 *   undo=N     widens its CPUs again whenever they change, up to N times
 *   pages      first fills a buffer from CPU 0
 *   stray=M    first leaves M MiB on device 0, and then takes only 600 MiB on its own
 *   burst=N    in rank 0: runs N busy threads, and prints when it got as many CPUs
 *   children=N in rank 0: first starts N children that sleep
 *   heap=M     fills M MiB from CPU 0, and uses them throughout
 *   train=S    counts its steps for S seconds, in place of 4
 *   hide       after its steps, makes itself non-dumpable and is busy on eight more threads
 *   spin=N     runs N busy threads throughout
 *   spin_on=C  starts a busy thread on CPU C, and leaves it free to move
 *   roam       gives its second thread every CPU, as ROCr does
 *   pinned     fills a shared anonymous buffer from CPU 0, as a far cudaHostAlloc would
 *   outlast    after its report, ends as many seconds later as its rank, and prints its last CPUs
 *   fail       exits 75 once it is placed, unless its launcher has restarted it
 *
 * The test's files are in /run/lab/gpu:
 *   gpus       a line a GPU, in the runtime's order: position, file, address, KFD id, NUMA node, CPUs
 *   plan       what to wait for (near, rounds, steps or nothing), how many workers, whether the driver lists them
 *   hold       while it exists, workers stay after their report
 */
#include "runtime.h"
#include <signal.h>
#include <sys/prctl.h>
#ifdef _OPENMP
#include <omp.h>
#endif

enum { WORKERS = 4, PATIENCE_S = 60, PAGES = 1500, RESTART = 75, WARM_UP_S = 2 };

static struct gpu *used[MOST];
static int used_count, workers, has_driver, undo, undone, helper, is_busy;
static char goal[16], *buffer, *heap;
static long heap_mib;

/* Waits for a condition. Past the limit it goes on, and the report shows what is wrong. */
#define AWAIT(condition) \
	for (time_t end = time(NULL) + PATIENCE_S; !(condition) && time(NULL) < end;) pause_briefly()

static void pause_briefly(void)
{
	cpu_set_t now, all;
	usleep(50000);
	if (undone >= undo)
		return;
	sched_getaffinity(0, sizeof now, &now);
	memset(&all, 0xff, sizeof all);
	if (CPU_COUNT(&now) < 16 && !sched_setaffinity(0, sizeof all, &all))
		undone++;
}

static long meet(const char *path)
{
	struct stat file;
	long place = append(path, ".");
	AWAIT(!stat(path, &file) && file.st_size >= workers);
	return place;
}

/* Whether a process is in this one's step, as far as its cgroup tells. */
static int is_of_this_step(const char *pid)
{
	char *own = strstr(field("/proc/self/cgroup", "0::"), "/step_");
	return !own || strstr(field(text("/proc/%s/cgroup", pid), "0::"), strndup(own, strcspn(own + 1, "/") + 2));
}

/* Waits until each watcher of this step has slept `count` more times. Before its exec, one is a slurmstepd. */
static int await_rounds(int count)
{
	int found = 0;
	DIR *proc = opendir("/proc");
	for (struct dirent *entry; (entry = readdir(proc));) {
		struct stat owner;
		if (!atoi(entry->d_name) || fstatat(dirfd(proc), entry->d_name, &owner, 0) || owner.st_uid != getuid())
			continue;
		if (!is_of_this_step(entry->d_name))
			continue;
		char *status = text("/proc/%s/status", entry->d_name);
		AWAIT(strcmp(field(status, "Name:\t"), "slurmstepd"));
		if (strcmp(field(status, "Name:\t"), "gpu-affinity-wa"))
			continue;
		const char *key = "voluntary_ctxt_switches:";
		long enough = atol(field(status, key)) + count;
		AWAIT(strchr("Z", *field(status, "State:\t")) || atol(field(status, key)) >= enough);
		found++;
	}
	closedir(proc);
	return found;
}

static int is_near(int thread)
{
	cpu_set_t cpus;
	sched_getaffinity(thread, sizeof cpus, &cpus);
	for (int n = 0; n < used_count; n++)
		for (int cpu = used[n]->first_cpu; cpu <= used[n]->last_cpu; cpu++)
			CPU_CLR(cpu, &cpus);
	return !CPU_COUNT(&cpus);
}

/* Linux 6.1's move_pages does not find a page that NUMA balancing has marked, and numa_maps does. */
static int far_pages(void)
{
	if (!buffer)
		return 0;
	char *key = text(" N%d=", used[0]->numa), *near = strstr(field("/proc/self/numa_maps", text("%lx ", buffer)), key);
	/* numa_maps counts the kernel's pages, which on Arm may be larger. */
	return PAGES * PAGE / getpagesize() - (near ? atoi(near + strlen(key)) : 0);
}

static void bind_to(int cpu)
{
	cpu_set_t cpus;
	CPU_ZERO(&cpus);
	CPU_SET(cpu, &cpus);
	sched_setaffinity(0, sizeof cpus, &cpus);
}

static void *fill(void *is_shared)
{
	bind_to(0);
	buffer = mmap(NULL, PAGES * PAGE, PROT_READ | PROT_WRITE, (is_shared ? MAP_SHARED : MAP_PRIVATE) | MAP_ANONYMOUS, -1, 0);
	/* This keeps it from being merged with its neighbours. */
	madvise(buffer, PAGES * PAGE, MADV_DONTDUMP);
	memset(buffer, 1, PAGES * PAGE);
	return NULL;
}

static void *idle(void *unused)
{
	__atomic_store_n(&helper, gettid(), __ATOMIC_SEQ_CST);
	pause();
	return unused;
}

static void *spin(void *unused)
{
	while (__atomic_load_n(&is_busy, __ATOMIC_RELAXED))
		relax();
	return unused;
}

static void start_spinning(int count)
{
	pthread_t thread;
	is_busy = 1;
	while (count--)
		pthread_create(&thread, NULL, spin, NULL);
}

static void start_spinning_on(int cpu)
{
	pthread_t thread;
	pthread_attr_t attributes;
	cpu_set_t cpus;
	CPU_ZERO(&cpus);
	CPU_SET(cpu, &cpus);
	pthread_attr_init(&attributes);
	pthread_attr_setaffinity_np(&attributes, sizeof cpus, &cpus);
	is_busy = 1;
	if (pthread_create(&thread, &attributes, spin, NULL))
		fputs("worker: cannot start a thread on that CPU\n", stderr), exit(1);
	sched_getaffinity(0, sizeof cpus, &cpus);
	pthread_setaffinity_np(thread, sizeof cpus, &cpus);
}

static void burst(int count)
{
	cpu_set_t cpus;
	long start = milliseconds();
	start_spinning(count);
	AWAIT(!sched_getaffinity(0, sizeof cpus, &cpus) && CPU_COUNT(&cpus) >= count);
	printf("%d CPUs after %ld ms\n", CPU_COUNT(&cpus), milliseconds() - start);
	is_busy = 0;
}

static void start_sleepers(int count)
{
	while (count--)
		if (!fork())
			prctl(PR_SET_PDEATHSIG, SIGKILL), pause();
}

/* Fills the heap from CPU 0, and stays there. */
static void fill_heap(void)
{
	cpu_set_t own;
	sched_getaffinity(0, sizeof own, &own);
	bind_to(0);
	heap = memset(malloc(heap_mib << 20), 1, heap_mib << 20);
	sched_setaffinity(0, sizeof own, &own);
}

/* Gives the percentage of its steps that ran next to its GPU, once a watcher has had time to see it. */
static int count_steps(int seconds)
{
	long start = milliseconds(), touched = 0;
	int near = 0, all = 0, is_watched = has_driver && !gpus[0].kfd_id && await_rounds(0);
	while (is_watched && access(text(LAB "listed.%d", getpid()), F_OK) && milliseconds() < start + 1000 * PATIENCE_S)
		step(used[0]);
	train(used[0], WARM_UP_S);
	for (long end = milliseconds() + 1000 * seconds; milliseconds() < end; all++) {
		for (int n = 0; heap && n < 500; n++)
			heap[touched++ * PAGE % (heap_mib << 20)]++;
		near += step(used[0]);
	}
	return 100 * near / all;
}

static void report_surroundings(long place)
{
	char *lines;
	size_t length;
	int policy = -1;
	unsigned long numa = 0;
	FILE *stream = open_memstream(&lines, &length);
	syscall(SYS_get_mempolicy, &policy, &numa, 64, NULL, 0);
	fprintf(stream, "@probe %ld\tmemory=%d:%lx", place, policy, numa);
	for (char **variable = environ; *variable; variable++)
		fprintf(stream, "\tenv.%.4000s", strndupa(*variable, strcspn(*variable, "\t\n")));
	fputs("\n", stream);
	fclose(stream);
	append(LAB "report", lines);
}

static int work(char **options, int leaves_context_on_0)
{
	pthread_t thread;
	int fails = 0, linger = 0, stray = 0, threads = 0, outlasts = 0, roams = 0, hides = 0, seconds = 4, near_steps = 0;
	FILE *plan = fopen(LAB "plan", "r");
	if (fscanf(plan, "%15s %d %d", goal, &workers, &has_driver) != 3)
		return 1;
	start_runtime();
	for (; *options; options++) {
		int number;
		if (sscanf(*options, "device=%d", &number))
			used[used_count++] = &gpus[number % gpu_count];
		else if (sscanf(*options, "share=%d", &number))
			used[used_count++] = &gpus[local_rank() / number % gpu_count];
		else if (sscanf(*options, "linger=%d", &linger) || sscanf(*options, "stray=%d", &stray) || sscanf(*options, "burst=%d", &threads))
			;
		else if (sscanf(*options, "spin=%d", &number))
			start_spinning(number);
		else if (sscanf(*options, "spin_on=%d", &number))
			start_spinning_on(number);
		else if (!strcmp(*options, "outlast"))
			outlasts = 1;
		else if (sscanf(*options, "bind=%d", &number))
			bind_to(number);
		else if (!strcmp(*options, "pages") && !pthread_create(&thread, NULL, fill, NULL))
			pthread_join(thread, NULL);
		else if (!strcmp(*options, "pinned") && !pthread_create(&thread, NULL, fill, "shared"))
			pthread_join(thread, NULL);
		else if (sscanf(*options, "train=%d", &seconds))
			;
		else if (sscanf(*options, "children=%d", &number))
			start_sleepers(local_rank() ? 0 : number);
		else if (sscanf(*options, "heap=%ld", &heap_mib))
			fill_heap();
		else if (!strcmp(*options, "hide"))
			hides = 1;
		else if (!strcmp(*options, "roam"))
			roams = 1;
		else if (!strcmp(*options, "fail"))
			fails = !atoi(getenv("TORCHELASTIC_RESTART_COUNT"));
		else
			sscanf(*options, "undo=%d", &undo);
	}
	if (!used_count)
		used[used_count++] = &gpus[local_rank() % gpu_count];
#ifdef _OPENMP
#pragma omp parallel num_threads(2)
	if (omp_get_thread_num())
		helper = gettid();
#else
	pthread_create(&thread, NULL, idle, NULL);
#endif
	AWAIT(__atomic_load_n(&helper, __ATOMIC_SEQ_CST));
	cpu_set_t all;
	if (roams)
		sched_setaffinity(helper, sizeof all, memset(&all, 0xff, sizeof all));
	if (has_driver && leaves_context_on_0 && used[0] != gpus)
		allocate(gpus, 500);
	if (stray) {
		allocate(gpus, stray);
		AWAIT(!access(text(LAB "listed.%d", getpid()), F_OK));
		unlink(text(LAB "listed.%d", getpid()));
	}
	for (int n = 0; has_driver && n < used_count; n++)
		allocate(used[n], stray ? 600 : 20000);
	if (fails) {
		AWAIT(is_near(0));
		return RESTART;
	}

	long place = meet(LAB "started");
	sleep(linger);
	if (!strcmp(goal, "near")) {
		AWAIT(undone == undo && is_near(0) && is_near(helper) && !far_pages());
	} else if (!strcmp(goal, "steps")) {
		near_steps = count_steps(seconds);
		for (long end = milliseconds() + 1000 * PATIENCE_S; far_pages() && milliseconds() < end;)
			train(used[0], 1);
	} else if (!strcmp(goal, "rounds")) {
		if (has_driver && !gpus[0].kfd_id && access(LAB "broken", F_OK) && await_rounds(0))
			AWAIT(!access(text(LAB "listed.%d", getpid()), F_OK));
		/* Under auto the watcher first measures the worker. */
		if (has_driver && await_rounds(1))
			usleep(700000);
		for (int before = -1; before != undone;)
			before = undone, await_rounds(8);
	}
	if (hides && !prctl(PR_SET_DUMPABLE, 0))
		start_spinning(8), sleep(2), is_busy = 0;
	if (threads && !local_rank())
		burst(threads);
	meet(LAB "settled");
	const char *key = "Cpus_allowed_list:\t";
	append(LAB "report",
	       text("@probe %ld\tcpus=%s\tenv.THREAD=%s\tenv.GPUS=%d,%d\tenv.PID=%d\tenv.FAR_PAGES=%d\tenv.UNDONE=%d\tenv.NEAR_STEPS=%d\n",
		    place, field("/proc/self/status", key), field(text("/proc/self/task/%d/status", helper), key),
		    used[0]->position, used[used_count - 1]->position, getpid(), far_pages(), undone, near_steps));
	report_surroundings(place);
	meet(LAB "reported");
	while (!access(LAB "hold", F_OK))
		strcmp(goal, "steps") ? pause_briefly() : (void)step(used[0]);
	if (outlasts) {
		sleep(local_rank());
		printf("%s\n", field("/proc/self/status", key));
	}
	return 0;
}

static int await_children(void)
{
	int worst = 0;
	for (int status; wait(&status) > 0;)
		worst |= WIFEXITED(status) ? WEXITSTATUS(status) : 1;
	return worst;
}

static int launch(const char *count, char **command, int restarts)
{
	for (int rank = 0; rank < WORKERS; rank++) {
		if (fork())
			continue;
		setenv("LOCAL_RANK", text("%d", rank), 1);
		setenv(count, text("%d", WORKERS), 1);
		setenv("TORCHELASTIC_RESTART_COUNT", text("%d", restarts), 1);
		execvp(*command, command);
		perror(*command), _exit(127);
	}
	int status = await_children();
	return status == RESTART && !restarts ? launch(count, command, 1) : status;
}

int main(int argc, char **argv)
{
	const char *verb = argc > 1 ? argv[1] : "";
	if (!strcmp(verb, "launch"))
		return launch(argv[2], argv + 3, 0);
	if (!strcmp(verb, "rounds"))
		return !await_rounds(atoi(argv[2]));
	if (!strcmp(verb, "storm")) {
		for (int left = atoi(argv[2]); left--; wait(NULL))
			if (!vfork())
				_exit(0);
		return 0;
	}
	if (!strcmp(verb, "busy")) {
		cpu_set_t cpus;
		for (long end = milliseconds() + 1000 * atoi(argv[2]); milliseconds() < end;)
			relax();
		sched_getaffinity(0, sizeof cpus, &cpus);
		return printf("%d\n", CPU_COUNT(&cpus)) < 0;
	}
	if (!strcmp(verb, "exec")) {
		start_runtime();
		allocate(&gpus[local_rank() % gpu_count], 20000);
		return execvp(argv[2], argv + 2);
	}
	if (strcmp(verb, "spawn"))
		return work(argv + 1, 0);
	for (int rank = 0; rank < WORKERS; rank++)
		if (!fork())
			return work((char *[]){text("device=%d", rank), argv[2], NULL}, 1);
	return await_children();
}
