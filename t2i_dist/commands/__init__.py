"""The command line. It parses arguments, and imports torch only when a command needs it."""
