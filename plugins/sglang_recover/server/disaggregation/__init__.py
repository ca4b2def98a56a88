"""Prefill and decode on separate servers, either of which may fail over.

A router sends each request to both, with a room in which they meet. An engine warms up and proves
itself as an ordinary one, and takes its `role` only when it is about to serve.

A room does not outlast a failure on either side, so it is never entered twice. When the gateway
sends a request again:

- the prefill server answers the router alone, with no transfer (`prefill`);
- the decode server gives the room up, and asks for a prefill of its own in a new one (`decode`).

Each has its gateway send a request again when the other has failed. `rooms` is how they tell.
"""
