"""Arrays in, arrays out. Nothing here knows of rows, partitions or results."""
