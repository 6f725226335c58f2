"""What a fit gives back, and the statistics that are computed from it when first asked for."""
