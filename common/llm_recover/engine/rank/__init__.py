"""What runs in a rank, which is a process that holds the model or a part of it."""
