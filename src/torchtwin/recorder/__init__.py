"""Recording a running step as a twin."""
