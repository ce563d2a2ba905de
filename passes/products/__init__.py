"""Matrix products and convolutions on the clusters: their forms, the search for a schedule, their programs."""
