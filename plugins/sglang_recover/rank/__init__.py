"""What runs in SGLang's schedulers, of which each rank has one."""
