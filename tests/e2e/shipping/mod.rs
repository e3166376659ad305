//! What is shipped beside the service: manifests, examples and the command line.
