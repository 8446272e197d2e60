"""All the ranks of a job, simulated together on a cluster."""
