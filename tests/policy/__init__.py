"""The policy, alone and under the real replica."""
