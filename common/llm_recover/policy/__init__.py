"""Every recovery decision. Pure: no I/O and no clock."""
