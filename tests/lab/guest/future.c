/* Preloaded, this makes Slurm's programs claim the API of a release that is decades away. */
long slurm_api_version(void)
{
	return 99L << 16;
}
