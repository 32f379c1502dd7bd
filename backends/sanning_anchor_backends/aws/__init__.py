"""Amazon Web Services: S3 as a store, and KMS as a signer."""
