"""Matrix contractions and convolutions on the clusters: their mappings, schedules and programs."""
