//! `leasehold worker local`, driven through the plugin API alone.

mod confinement;
mod exec;
mod lifecycle;
mod serving;
mod templates;
mod worker;
