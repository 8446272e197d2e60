"""The data model of a workload, its file, and what is known of each operator. Never imports torch."""
