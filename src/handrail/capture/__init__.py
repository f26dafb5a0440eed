"""Records of what callers asked and were told, for testing and training the next version.

`records.py` has the format, `writer.py` the `CaptureWriter` that a server uses, and `files.py` the files on disk.
"""
