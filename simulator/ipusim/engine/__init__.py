"""The discrete-event engine. It knows Programs and targets, and no op."""
