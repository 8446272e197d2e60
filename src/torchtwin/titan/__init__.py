"""torchtitan's own trainer, for any model of a shape that it has. `plan --trainer torchtitan` prints the command."""
