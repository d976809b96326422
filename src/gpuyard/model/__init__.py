"""Types shared by clients and server. Standard library only."""
