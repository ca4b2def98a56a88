"""Which request, if any, is to blame when an engine fails. The gateway carries it out.

`origin` says whether a failure could be a request's doing. `suspicion` counts such failures
against the requests that the engine held, and gives the verdicts. `turns` orders the suspects, whom
the next engine gets one after another.
"""
