"""The search for shortcuts: things that tell the label in the sources, and will not at the next site."""
