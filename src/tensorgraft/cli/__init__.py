"""The command line. It imports the library only once a command runs, so that `--help` is quick."""
