//! `leasehold worker local`, driven through the plugin API alone.

mod confinement;
mod exec;
mod lifecycle;
pub(crate) mod limits;
mod serving;
mod templates;
pub(crate) mod worker;
