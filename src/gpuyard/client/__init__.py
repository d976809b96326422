"""Finding a server and talking to it, with the standard library only."""
