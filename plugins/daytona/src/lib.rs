//! The provider whose sandboxes are Daytona's.
