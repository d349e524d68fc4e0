"""From files to a HuggingFace model (`load`), and from that model as it is (`live`) to the op graph (`trace`)."""
