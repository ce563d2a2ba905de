"""Matrix products and convolutions on the clusters: their forms, schedules and programs."""
