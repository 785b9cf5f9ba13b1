"""The results frame, its statistics over seeds, and the claims. Nothing here runs a model or needs torch."""
