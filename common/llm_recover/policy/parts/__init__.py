"""The parts of the policy's state, each with the few rules that concern it alone."""
