"""The memory layer and the library, on the host and on a GPU. `make test-gpu` runs the latter."""
