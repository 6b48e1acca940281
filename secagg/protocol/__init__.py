"""The client and server state machines, and their messages."""
