"""One module per subcommand of `pane`, each with `add_arguments(parser)` and `run(arguments)`."""
