"""Tests that run on every rank of a process group. `tests/integrations/test_distributed.py` launches them."""
