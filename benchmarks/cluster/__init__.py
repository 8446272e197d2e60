"""How well `plan` and `estimate --cluster` predict measured jobs, and how quickly."""
