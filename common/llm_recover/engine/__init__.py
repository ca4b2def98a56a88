"""What runs inside an engine, and the interface that an engine plugin implements."""
