//! Leasehold's two gRPC APIs, and the transport that both ends of each share.
//!
//! The feature `api` gives the public API and `provider` the plugin API. The `.proto` files are
//! the contract; this crate adds no rules of its own.

pub mod json;
mod redacted;
pub mod transport;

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
    pub const FILE_DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/api.binpb"));

    /// The domain of this API's `google.rpc.ErrorInfo`.
    pub const ERROR_DOMAIN: &str = "leasehold.v1";

    crate::wire_names!(ErrorReason, "ERROR_REASON_");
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
            include_bytes!(concat!(env!("OUT_DIR"), "/provider.binpb"));

        /// The domain of this API's `google.rpc.ErrorInfo`.
        pub const ERROR_DOMAIN: &str = "leasehold.provider.v1";

        crate::wire_names!(ErrorReason, "ERROR_REASON_");
        crate::wire_names!(Capability, "CAPABILITY_");
    }
}

/// Gives an enum the short names that errors and people use: its values without their prefix.
#[cfg(any(feature = "api", feature = "provider"))]
macro_rules! wire_names {
    ($enum:ty, $prefix:literal) => {
        impl $enum {
            #[doc = concat!("This value's name without `", $prefix, "`.")]
            pub fn short_name(self) -> &'static str {
                self.as_str_name().trim_start_matches($prefix)
            }

            /// The inverse of [`short_name`](Self::short_name).
            pub fn from_short_name(name: &str) -> Option<Self> {
                Self::from_str_name(&format!("{}{name}", $prefix))
            }
        }
    };
}
#[cfg(any(feature = "api", feature = "provider"))]
use wire_names;
