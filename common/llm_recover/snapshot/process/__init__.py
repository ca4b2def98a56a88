"""Freezes a tree of processes and brings it back: CRIU, the CUDA checkpoint and namespaces.

- `criu` has `Criu`, with `dump` and `restore`. `requirements` checks the machine for it, and
  `descriptors` checks the processes.
- `cuda` has `checkpoint`, `restore` and `describe_gpus`.
- `sandbox` has `Sandbox`, the namespaces in which an engine runs. `mounts` frees a snapshot
  from their mount points, and `job` lets the driver checkpoint memory that ranks share.
- `stream`, `cuda_driver` and `sandbox_init` are the programs that those three start. `helper` is
  how `stream` and `snapshot.refill` are started and report.
"""
