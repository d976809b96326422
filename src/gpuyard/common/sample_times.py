"""When jobs and pods are sampled. The server and the agents go by the same figures."""

DEFAULT_SAMPLE_S = 10.0
QUICK_S = 2.0
"""The longest interval for a job with a fraction of a card, whose neighbours depend on its being checked."""
SETTLING_S = 1.0
"""A driver's figure covers up to this long, so an earlier one may show the card's previous job."""
SAMPLES_IN_A_REPORT = 3
"""A node's agent sends so many samples at once."""
