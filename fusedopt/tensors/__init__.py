"""Layouts, shards, fingerprints and transfers of tensors. These modules do not depend on optimizers."""
