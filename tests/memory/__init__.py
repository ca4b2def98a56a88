"""GMS, the memory backends and the library."""
