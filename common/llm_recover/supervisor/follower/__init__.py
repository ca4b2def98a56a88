"""A follower's side of a replica over several hosts. `hosts.messages` has the theory.

`main.Follower` is its life. A `session` keeps it in touch with the leader. `parts` does what the
leader asks of this host's processes, and `front` what it asks of its port. `desk` answers this
host's engines and operators, with `copies` for the inputs.
"""
