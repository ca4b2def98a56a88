"""The data that crosses processes. The supervisor and the engines share nothing else."""
