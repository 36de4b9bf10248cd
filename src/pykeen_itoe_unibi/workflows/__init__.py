"""Complete workflows from a graph to files, which the command line runs."""
