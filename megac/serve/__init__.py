"""The OpenAI API over the engine. `lengths` and `sockets` need neither torch nor the extra `megac[serve]`."""
