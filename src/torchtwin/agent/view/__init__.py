"""The private view of the files: a script sees its own changes, and the user's files stay as they were.

What it writes lies in a shadow tree. A journal says which real paths it has replaced, removed or renamed.
Changes are made by the `supervisor`, outside the script, to which the kernel hands every call that would make
one. Python's reads are too many for that, so `python_reads` sends them to the right place itself.
"""
