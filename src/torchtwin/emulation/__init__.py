"""Stand-ins for absent ranks: a process group whose collectives take the time that a cluster would need."""
