"""The simulated GPU itself."""
