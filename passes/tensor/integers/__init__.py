"""What `lower-integers` puts in the place of the integers that the machine computes."""
