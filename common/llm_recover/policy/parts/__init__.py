"""The parts of `state.State`, each with the few rules that concern it alone."""
