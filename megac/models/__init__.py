"""Load a HuggingFace model and trace it into the op graph."""
