"""GMS, the GPU Memory Service: it owns weight pages so that they outlive an engine."""
