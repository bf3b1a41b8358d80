"""The one place where a config becomes objects."""
