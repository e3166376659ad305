//! End-to-end tests. Each module drives the real `leasehold` binary.
