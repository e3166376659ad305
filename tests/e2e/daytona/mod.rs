//! The Daytona provider, against a fake Daytona.
