"""The GMS wire protocol, its client, and how allocation sets are named."""
