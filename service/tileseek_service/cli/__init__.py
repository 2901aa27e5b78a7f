"""The command line. Commands import their dependencies lazily, to keep `--help` fast."""
