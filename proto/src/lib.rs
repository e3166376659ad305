//! The generated code of Leasehold's two gRPC APIs.
//!
//! The feature `api` gives the public API and `provider` the plugin API. The `.proto` files are
//! the contract; this crate adds no rules of its own.

/// The public API, `leasehold.v1`.
#[cfg(feature = "api")]
#[allow(
    clippy::large_enum_variant,
    clippy::doc_overindented_list_items,
    clippy::doc_lazy_continuation
)]
pub mod v1 {
    tonic::include_proto!("leasehold.v1");

    /// The encoded descriptors of this API, with their comments.
    pub const FILE_DESCRIPTOR_SET: &[u8] =
        include_bytes!(concat!(env!("OUT_DIR"), "/leasehold.v1.binpb"));

    /// The domain of this API's `google.rpc.ErrorInfo`.
    pub const ERROR_DOMAIN: &str = "leasehold.v1";
}

/// The plugin API.
#[cfg(feature = "provider")]
pub mod provider {
    /// `leasehold.provider.v1`.
    #[allow(
        clippy::large_enum_variant,
        clippy::doc_overindented_list_items,
        clippy::doc_lazy_continuation
    )]
    pub mod v1 {
        tonic::include_proto!("leasehold.provider.v1");

        /// The encoded descriptors of this API, with their comments.
        pub const FILE_DESCRIPTOR_SET: &[u8] =
            include_bytes!(concat!(env!("OUT_DIR"), "/leasehold.provider.v1.binpb"));

        /// The domain of this API's `google.rpc.ErrorInfo`.
        pub const ERROR_DOMAIN: &str = "leasehold.provider.v1";
    }
}
