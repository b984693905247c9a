"""Files on fsspec: whole-file reads and writes, and the versioned format of saved results."""
