"""One file for each `--model.kind`, under that name. It defines one subclass of `Network`."""
