"""Questions that take many compilations to answer: sweeps, tuning, explanations and differences."""
