"""The drop-in `generate()`: transformers prepares the arguments, and its decoding loop runs on the kernel."""
