"""The private view of the files: a script sees its own changes, and the user's files stay as they were.

What it writes lies in a shadow tree. A journal says which real paths it has replaced, removed or renamed.
Changes are made by the `supervisor`, outside the script, to which the kernel hands every call that would make
one. Python's reads are too many for that, so `python_reads` sends them to the right place itself.

- A write that cannot be held back is refused, and a warning gives its path and the flag. Those are making a Unix
  socket outside `tempfile`'s folder, and moving an old file out of an allowed path, which would lose it.
- A program other than Python cannot `cd` into a held-back folder or run a held-back program. If the script enters
  one, as Hydra does, such programs see the shadow's path as their working directory.
- Rust code, and whatever else opens files with `O_CLOEXEC` without Python's `open`, reads the real file.
  safetensors, `Tokenizer.from_file`, SQLite and compiled modules are covered.
- A signal can interrupt a change that native code is making, with `EINTR`. Python's are tried again.
- Other native reads go through our process. If there are hundreds a second, as with OpenCV, the script is started
  again with those left to the kernel, unless it reads back its own files that way.
- Programs that gain privileges, such as `sudo`, do not work. What a daemon such as Docker does for the script is
  not held back.
"""
