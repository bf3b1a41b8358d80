"""The typed config: the only source of flags, help, YAML, validation and the W&B config."""
