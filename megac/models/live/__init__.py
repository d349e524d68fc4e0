"""A model as its user holds it, with adapters, hooks and patches: what has changed, and copies that leave it alone."""
