"""Each kind of source, as a stream of encoded images and skipped files."""
