"""Google Cloud: Cloud Storage as a store, and Cloud KMS as a signer."""
