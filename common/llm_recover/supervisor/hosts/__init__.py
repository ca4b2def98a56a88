"""What the supervisors of one replica have in common, when it spans several hosts.

Begin with `messages`, which has the theory. They travel on a `line`, which outlasts any one
`connection`. `trust` says who may connect, and `likeness` whether two hosts belong together.

`followers` and `floor` are how the leader's replica reaches the others; on one host there are
none. The packages `leader` and `follower` have the rest of either side.
"""
