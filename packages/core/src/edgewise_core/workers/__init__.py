"""Models in child processes, since runtimes crash and print."""
