"""Everything but contractions, on the vector cores: one pass over the words of a result, in any layouts."""
