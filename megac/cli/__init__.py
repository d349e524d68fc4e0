"""The `megac` command. A command imports torch only when it runs."""
