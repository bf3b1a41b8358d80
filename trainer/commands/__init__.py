"""One module per `imago` command, each with `add_arguments(parser)` and `run(arguments)`.

Heavy libraries are imported inside `run`, so that help and bad options answer at once.
"""
