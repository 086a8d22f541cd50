"""One module for each command. Each imports the compiler only when it runs, so that `--help` is quick."""
