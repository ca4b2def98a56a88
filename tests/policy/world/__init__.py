"""The real replica over fake processes, a fake GMS and a virtual clock.

The policy, the replica, the launcher, the engines' handles, the hang watch, the switch, handovers,
captures and restores are the product's. The fakes know the truth, and note each broken rule.
"""
