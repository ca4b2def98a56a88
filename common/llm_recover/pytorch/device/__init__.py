"""Between torch's storages and allocator and the memory of a device."""
