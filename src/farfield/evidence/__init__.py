"""What a reviewer asks of a model, as functions of its answers on labelled samples."""
