"""The measurements of the peer libraries. They run in a separate environment, without lit_ctr."""
