"""From the events of a trace to the ops of a twin. The readers of all trace formats share this."""
