"""Every way of recovering, side by side: on a CPU or on GPUs, with any model."""
