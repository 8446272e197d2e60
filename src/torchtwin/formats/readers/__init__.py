"""One module for each format that can be an input. It is found by being here, and has:

- `NAME`, for messages;
- `recognises(file)`, which looks only at `file.head` or `file.text_head`;
- `read(file)`, which gives a `Twin`; or a `Trace` of one rank, whose number and partner may follow from other inputs;
- if its files are paired or ranked by what they say, `process_and_rank(file)`.
"""
