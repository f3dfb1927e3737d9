"""Error and speed of each kernel, against plain NumPy and against its peers."""
