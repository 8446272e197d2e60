"""Recording a step on the fake device: of one rank, or of every rank of a job from the few that differ."""
