"""The one loop; checkpoints; device, precision and ranks behind one seam."""
