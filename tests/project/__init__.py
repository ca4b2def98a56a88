"""The docs, the deployment files and the GPU kit."""
