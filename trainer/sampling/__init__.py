"""The model that users hold: loading it, drawing from it and sharing it."""
