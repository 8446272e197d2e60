"""Finding out what this machine can do, by trying each thing in a process of its own."""
