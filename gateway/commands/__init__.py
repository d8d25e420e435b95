"""One module per subcommand of `pane`, each with `add_arguments(parser)` and `run(arguments)`.

`COMMANDS` in cli.py lists them. The other modules here are their helpers.
"""
